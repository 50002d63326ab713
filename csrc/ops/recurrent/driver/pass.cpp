#include "ops/recurrent/driver/pass.h"

#include <algorithm>

namespace sase::recurrent {

Pass::Pass(Kind kind, const Kernel& kernel, FastestArithmetic fastest, Call& call, Index pool)
    : threads{pool, pool}, kind_(kind), kernel_(kernel), call_(call), ranking_(call) {
  call.schedule = ranking_.schedule();
  prepare_weights(fastest);

  const Index states = round_up(call.sequences, call.batch_parts) * state_stride(call);
  const Index depth = kind == kForward ? max(call.features, call.units) : gates(call) * call.units;
  for (Index direction = 0; direction < call.directions; ++direction) {
    Direction& d = call.direction[direction];
    d.h[0] = workspace.take(states);
    d.h[1] = kind == kForward ? workspace.take(states) : nullptr;
    d.c = call.lstm ? workspace.take(states) : nullptr;
    const bool converts =
        d.w_ih.packed.arithmetic != kFloat32Fma || d.w_hh.packed.arithmetic != kFloat32Fma;
    for (Index part = 0; part < call.batch_parts * call.unit_parts; ++part) {
      Task& task = tasks.emplace_back();
      task.direction = direction;
      task.batch_part = part / call.unit_parts;
      task.units = range_of({part % call.unit_parts, call.unit_parts}, call.units, kGroup);
      task.operand = converts ? workspace.take(prepared_a_floats(kMaxRows, depth)) : nullptr;
    }
  }
}

PackedB Pass::take_packed(Arithmetic arithmetic, Index k, Index n) {
  return packed_b_in(workspace.take(packed_b_floats(arithmetic, k, n)), arithmetic, k, n);
}

void Pass::prepare_weights(FastestArithmetic fastest) {
  Call& call = call_;
  const Index tokens = real_tokens(call.schedule);
  const auto weight = [&](TypedPointer data, Index width, bool may_pack) -> Weight {
    const Index k = kind_ == kForward ? width : gates(call) * call.units;
    const Index n = kind_ == kForward ? round_up(gates(call) * call.units, kMaxLanes) : width;
    if (!may_pack || !repays_packing(call, tokens)) return {data, {kFloat32Fma, k, n, {}, {}, {}}};
    return {data, take_packed(choose_arithmetic(fastest, call, tokens, k, n), k, n)};
  };
  std::vector<const PackedB*> to_quantize;
  for (Index reverse = 0; reverse < call.directions; ++reverse) {
    Direction& d = call.direction[reverse];
    d.w_ih = weight(reverse ? call.in.w_ih_reverse : call.in.w_ih, call.features,
                    !is_projected(call) && (kind_ == kForward || call.grad.x.data));
    d.w_hh = weight(
        reverse ? call.in.w_hh_reverse : call.in.w_hh, call.units,
        kind_ == kForward ? steps_repay_packing(call) : call.grad.h0 || call.schedule.steps > 1);
    if (kind_ == kForward) {
      d.b_ih = workspace.take(gate_stride(call));
      d.b_hh = workspace.take(gate_stride(call));
    }
    for (const PackedB* b : {&d.w_ih.packed, &d.w_hh.packed}) {
      if (is_int16(b->arithmetic)) to_quantize.push_back(b);
    }
  }
  threads = share_steps(call, call.direction[0].w_hh.packed, threads.pool);

  const auto pack = kind_ == kForward ? kernel_.pack_for_forward : kernel_.pack_for_backward;
  const bool packs = repays_packing(call, tokens);
  const Index parts = packs ? ceil_div(threads.working, call.directions) : 1;
  parallel_for(call.directions * parts, {threads.pool, packs ? threads.working : 1},
               [&](Index task, Index) { pack(call, task / parts, {task % parts, parts}); });
  parallel_for(to_quantize.size(), threads,
               [&](Index task, Index) { kernel_.quantize(*to_quantize[task]); });
}

// Calls body(direction, rank, the offset of its state, that of its row in a tensor).
template <class Body>
void Pass::each_state(Body body) {
  const Call& call = call_;
  const Index count = call.directions * call.sequences;
  parallel_ranges(count, call.units, threads.pool, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Index direction = i / call.sequences, rank = i % call.sequences;
      const Index row = direction * call.sequences + call.schedule.sequences[rank];
      body(call.direction[direction], rank, state_row(call, rank) * state_stride(call),
           row * call.units);
    }
  });
}

void Pass::read_states(TypedPointer h, TypedPointer c) {
  each_state([&](const Direction& d, Index, Index state, Index row) {
    const auto read = [&](float* to, TypedPointer from) {
      std::fill_n(to, padded_units(call_), 0.f);
      if (from) kernel_.convert({to, kFloat32}, from + row, call_.units);
    };
    read(d.h[0] + state, h);
    if (d.c) read(d.c + state, c);
  });
}

void Pass::write_states(TypedPointer h, TypedPointer c) {
  if (!h && !c) return;
  each_state([&](const Direction& d, Index rank, Index state, Index row) {
    float* last = d.h[kind_ == kForward ? call_.schedule.lengths[rank] % 2 : 0];
    if (h) kernel_.convert(h + row, {last + state, kFloat32}, call_.units);
    if (c) kernel_.convert(c + row, {d.c + state, kFloat32}, call_.units);
  });
}

}  // namespace sase::recurrent
