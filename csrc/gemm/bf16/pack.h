// Operands as pairs of bfloat16: each 32-bit word holds two neighbours in depth, the first in its
// low half. An odd depth ends with a zero.
#pragma once

#include "gemm/bf16/dot.h"

namespace sase {
namespace {

// Up to 2 kLanes bfloat16 as they are, and no byte beyond them.
SASE_INLINE Vec load_pairs(const std::uint16_t* from, Index count) {
  if (count >= 2 * kLanes) return load(from);
#ifdef __AVX512BW__
  return (Vec)_mm512_maskz_loadu_epi16((1u << count) - 1, from);
#else
  Vec some = {};
  std::memcpy(&some, from, count * sizeof *from);
  return some;
#endif
}

template <class Dot>
struct BFloat16Packing : Dot {
  // A vector of words from a line's first `count` elements.
  template <class Type>
  static SASE_INLINE Vec pack_k_major(Type, const typename Type::Element* from, Index count) {
    const Vec second = count > kLanes ? read_lanes<Type>(from + kLanes, 1, count - kLanes) : Vec{};
    return Dot::narrow(read_lanes<Type>(from, 1, count), second);
  }
  static SASE_INLINE Vec pack_k_major(BFloat16, const std::uint16_t* from, Index count) {
    return load_pairs(from, count);
  }

  // A word for each of `count` lines, from two rows across them. `odd` may be null.
  template <class Type>
  static SASE_INLINE Vec pack_mn_major(Type, const typename Type::Element* even,
                                       const typename Type::Element* odd, Index count) {
    return Dot::narrow_and_interleave(read_lanes<Type>(even, 1, count),
                                      odd ? read_lanes<Type>(odd, 1, count) : Vec{});
  }
  static SASE_INLINE Vec pack_mn_major(BFloat16, const std::uint16_t* even,
                                       const std::uint16_t* odd, Index count) {
    const Bits low = (Bits)read_lanes<BFloat16>(even, 1, count) >> 16;
    return (Vec)(low | (odd ? (Bits)read_lanes<BFloat16>(odd, 1, count) : Bits{}));
  }
};

// The word to[j, i / 2] gets the floats from[i, j] and from[i + 1, j], for each even i. That takes
// half the shuffles of transposing first. Both matrices have room for whole squares.
template <class Dot>
void transpose_into_pairs(Matrix to, Matrix from, Index rows, Index columns) {
  for (Index j = 0; j < columns; j += kLanes) {
    for (Index top = 0; top < rows; top += 2 * kLanes) {
      const float* source = from.at(top, j);
      const auto row = [&](Index i) SASE_INLINED {
        return top + i < rows ? load(source + i * from.row_stride) : Vec{};
      };
      Vec square[kLanes];
      SASE_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = Dot::narrow_and_interleave(row(2 * i), row(2 * i + 1));
      }
      transpose_square(square);
      float* target = to.at(j, top / 2);
      SASE_UNROLL
      for (int i = 0; i < kLanes; ++i) store(target + i * to.row_stride, square[i]);
    }
  }
}

}  // namespace
}  // namespace sase
