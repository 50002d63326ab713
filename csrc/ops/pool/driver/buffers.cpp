#include "ops/pool/driver/buffers.h"

#include <algorithm>

namespace sase::pool {
namespace {

// For a tile of tokens by `width`, or its transpose, in any layout.
Index buffer_floats(Index width, bool used) {
  return used ? (width + kNrMultiple) * kRowStride : 0;
}

Index int16_floats(const Call& call, Index lines, Index depth, bool used) {
  return used && is_int16(call.arithmetic) ? int16_matrix_floats(lines, depth) : 0;
}

template <class Take>
void token_buffers(TileBuffers& b, const Call& call, bool backward, Take take) {
  const bool own_values = has_own_values(call), projects = !(backward && call.out.hidden);
  const bool needs_vt = backward && transposes_values(call);
  const bool x_bfloat16 = keys_stay_bfloat16(call);
  const bool v_bfloat16 = own_values && stays_bfloat16(call, values_of(call));
  const auto addresses = [&](bool used) {
    return used ? reinterpret_cast<const std::uint16_t**>(take(2 * kTile)) : nullptr;
  };
  const Index x_words = x_bfloat16 ? call.d / 2 + 1 : call.d;
  const Index v_words = v_bfloat16 ? call.dv / 2 + 1 : call.dv;
  const bool x_transposed = channels_first(call.in.h),
             v_transposed = channels_first(values_of(call)), casts = casts_tokens(call);
  b.x = take(buffer_floats(x_words, !x_bfloat16 || x_transposed || casts));
  b.xt = take(buffer_floats(x_words, projects || (needs_vt && !own_values) || x_transposed));
  b.x_rows = addresses(x_bfloat16);
  b.gt = take(buffer_floats(call.da, projects && call.in.gate.data));
  b.v = take(buffer_floats(v_words, own_values && (!v_bfloat16 || v_transposed || casts)));
  b.vt = take(buffer_floats(v_words, own_values && (needs_vt || v_transposed)));
  b.v_rows = addresses(v_bfloat16);
  b.int16_xt = take(int16_floats(call, kTile, call.d, projects));
}

template <class Take>
TileBuffers tile_buffers(const Call& call, bool backward, Take take) {
  const bool token_gradients = call.grad.h || call.grad.values || call.grad.gate;
  TileBuffers b;
  token_buffers(b, call, backward, take);
  b.u = take(buffer_floats(call.units, true));
  b.t = take(buffer_floats(call.da, has_own_t(call)));
  b.tt = take(buffer_floats(call.da, call.grad.w2.data));
  b.s = take(buffer_floats(call.r, backward));
  const bool gram = !backward && call.out.gram;
  b.a = take(buffer_floats(call.r, backward || gram));
  b.at = take(buffer_floats(call.r, gram));
  b.rescale = take(gram ? call.r : 0);
  b.dz = take(buffer_floats(call.units, backward));
  b.dzt = take(transposes_dz(call) ? kTile * padded_stride(call.units) : 0);
  b.dx = take(buffer_floats(std::max(call.d, call.dv), token_gradients));
  const bool weight_gradients = call.grad.w1 || call.grad.gate_weight;
  b.int16_x = take(int16_floats(call, call.d, kTile, call.grad.w1.data));
  b.int16_gate_x = take(int16_floats(call, call.d, kTile, call.grad.gate_weight.data));
  b.int16_dz = take(int16_floats(call, call.units, kTile, weight_gradients));
  b.int16_dzt = take(int16_floats(call, kTile, call.units, call.grad.h));
  return b;
}

}  // namespace

TileBuffers take_tile_buffers(Workspace& workspace, const Call& call, bool backward) {
  return tile_buffers(call, backward, [&](Index floats) { return workspace.take(floats); });
}

TileBuffers with_own_tokens(TileBuffers shared, Workspace& workspace, const Call& call,
                            bool backward) {
  token_buffers(shared, call, backward, [&](Index floats) { return workspace.take(floats); });
  return shared;
}

Index tile_floats(const Call& call, bool backward) {
  Index total = 0;
  tile_buffers(call, backward, [&](Index floats) -> float* {
    total += floats;
    return nullptr;
  });
  return total;
}

Scratch take_scratch(Workspace& workspace, const Call& call, Index hops, bool backward) {
  Scratch s;
  s.s = workspace.take(buffer_floats(hops, !backward));
  s.a = workspace.take(
      buffer_floats(hops, !backward && (!call.out.gram || is_bfloat16(call.hop_arithmetic))));
  s.rescale = workspace.take(hops);
  s.renormalize = workspace.take(hops + kMaxLanes);
  s.dattention = workspace.take(buffer_floats(hops, backward));
  s.dm = workspace.take(buffer_floats(call.dv, call.grad.h || call.grad.values));
  s.w1 = workspace.take(call.packs_w1_as_used ? panel_floats(call.units, kW1Block) : 0);
  s.gemm = workspace.take(call.dtype == kFloat32 ? 0 : kGemmScratchFloats);
  return s;
}

}  // namespace sase::pool
