// Where the stages find a token, a unit and a gate.
#pragma once

#include "gemm/gemm.h"
#include "ops/recurrent/kernel.h"
#include "ops/recurrent/stages/cells.h"

namespace sase::recurrent {
namespace {

// In a row that has `count` values for each unit, where each group of `width` units has its own
// together. Only the last group is narrower than kGroup.
constexpr Index interleaved(Index unit, Index value, Index count, Index width) {
  const auto u = static_cast<std::uint64_t>(unit);
  return Index(u / kGroup) * count * kGroup + value * width + Index(u % kGroup);
}

constexpr Index group_width(const Settings& s, Index unit) {
  return min(kGroup, s.units - unit / kGroup * kGroup);
}

// What a direction reads or writes at a step, in one of the call's tensors [n, B, width].
SASE_INLINE TypedPointer token_of(const Call& call, const Tokens& tensor, Dtype dtype,
                                  Index direction, Index step, Index rank) {
  const Schedule& schedule = call.schedule;
  const Index t = direction ? schedule.lengths[rank] - 1 - step : step;
  return call.in.batch_sizes ? token_at(tensor, dtype, 0, schedule.offsets[t] + rank)
                             : token_at(tensor, dtype, schedule.sequences[rank], t);
}

// Calls body(j, the vector from element j on) for `count` elements that lie `stride` apart.
template <class Body>
SASE_INLINE void each_vector(TypedPointer from, Index stride, Index count, Body body) {
  with_dtype(from.dtype, [&](auto type) SASE_INLINED {
    using Type = decltype(type);
    const auto* elements = static_cast<const typename Type::Element*>(from.data);
    for (Index j = 0; j < count; j += kLanes) {
      body(j, read_lanes<Type>(elements + j * stride, stride, count - j));
    }
  });
}

// The next token of a step lies elsewhere in the caller's memory, which the CPU cannot foresee.
SASE_INLINE void prefetch(TypedPointer from, Index count) {
  const Index bytes = min(count * element_bytes(from.dtype), 24 * kLineBytes);
  for (Index i = 0; i < bytes; i += kLineBytes)
    __builtin_prefetch(static_cast<char*>(from.data) + i);
}

inline void read_input(float* to, const Call& call, Index direction, Index step, Index rank) {
  each_vector(token_of(call, call.in.x, call.input_dtype, direction, step, rank),
              call.in.x.feature_stride, call.features,
              [=](Index j, Vec x) SASE_INLINED { store(to + j, x); });
}

SASE_INLINE float* saved_row(const Call& call, Index direction, Index token) {
  return call.out.saved + (direction * real_tokens(call.schedule) + token) * saved_floats(call);
}

// In such a row, the h that the step started from.
constexpr Index saved_h(const Settings& s) { return (gates(s) + 1) * padded_units(s); }

// A task's sequences that run at a step.
SASE_INLINE Index rows_at(const Call& call, const Task& task, Index step) {
  const Index all = running(call.schedule, step);
  return call.batch_parts == 1 ? all : ceil_div(all - task.batch_part, call.batch_parts);
}

SASE_INLINE Index rank_of(const Call& call, const Task& task, Index row) {
  return task.batch_part + row * call.batch_parts;
}

// The saved gates that a step's cells will write or read. They are far out of the caches, so the
// product that comes before the cells prefetches them.
struct SavedPrefetch : PrefetchList<kMaxRows> {
  SavedPrefetch(const Call& call, const Task& task, Index step, Range rows) {
    // Threads that share the units would each fetch the others' too.
    if (!call.out.saved || call.unit_parts > 1) return;
    for (Index row = rows.begin; row < rows.end; ++row) {
      add(saved_row(call, task.direction, call.schedule.offsets[step] + rank_of(call, task, row)),
          saved_floats(call) * sizeof(float));
    }
  }
};

// N vectors of neighbouring units, in rows that have room for whole groups.
template <int N>
struct Units {
  using V = Vectors<N>;
  Index first, width;  // they start a group or lie within one, which has this width

  SASE_INLINE Index operator[](int i) const { return first + i * kLanes; }

  // From a row of `count` values for each unit. With one, the row is simply in order.
  SASE_INLINE V read(const float* row, Index value = 0, Index count = 1) const {
    return read_as(row, value, count, kGroup);
  }

  // From a row of forward's products. Lanes past the last unit get whatever follows it.
  SASE_INLINE V read_gate(const float* row, Index gate, Index gates) const {
    return read_as(row, gate, gates, width);
  }

  SASE_INLINE V read_as(const float* row, Index value, Index count, Index group) const {
    row += interleaved(first, value, count, group);
    V x;
    SASE_EACH(i) x.at[i] = load(row + interleaved(i * kLanes, 0, count, group));
    return x;
  }

  SASE_INLINE void write(const V& x, float* row, Index value = 0, Index count = 1) const {
    row += interleaved(first, value, count, kGroup);
    SASE_EACH(i) store(row + interleaved(i * kLanes, 0, count, kGroup), x.at[i]);
  }

  // To a row that ends with the last unit.
  SASE_INLINE void write_exactly(const V& x, float* row) const {
    const Index lanes = width == kGroup ? kLanes : width - first % kGroup;
    SASE_EACH(i) write_lanes<Float32>(row + (*this)[i], x.at[i], lanes);
  }
};

// Calls body(Units) on all of a range that starts a group.
template <class Body>
SASE_INLINE void each_units(Range units, Body body) {
  const auto whole_groups = [&](auto vectors) SASE_INLINED {
    constexpr int N = decltype(vectors)::value;
    if constexpr (N * kLanes >= kGroup) {
      for (; size(units) >= N * kLanes; units.begin += N * kLanes)
        body(Units<N>{units.begin, kGroup});
    }
  };
  whole_groups(Constant<4>{}), whole_groups(Constant<2>{}), whole_groups(Constant<1>{});
  for (Index first = units.begin; first < units.end; first += kLanes) {
    body(Units<1>{first, size(units)});
  }
}

}  // namespace
}  // namespace sase::recurrent
