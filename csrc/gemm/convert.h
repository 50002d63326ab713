// The GEMM on operands that its arithmetic cannot all read in place. It converts a block at a time,
// which then stays in cache. That costs about 3 / m + 3 / n of the product's time.
#pragma once

#include "gemm/blocking.h"
#include "gemm/pack.h"

namespace sase {
namespace {

constexpr Index kPackedAFloats = kGemmScratchFloats / 3;
static_assert(kPackedAFloats >= kNrMultiple * (kKc + 2 * kMaxLanes));
static_assert(2 * kPackedAFloats >= panel_floats(kKc, kMinNc));

template <class Packing>
bool reads_in_place(OperandA a, Index k) {
  if (Packing::kPerWord == 1 || a.dtype != Packing::kDtype) return a.dtype == Packing::kDtype;
  const auto address = reinterpret_cast<std::uintptr_t>(a.data);
  return a.column_stride == 1 && a.row_stride % 2 == 0 && k % 2 == 0 && address % 4 == 0;
}

template <class Packing>
StridedView pack_a(float* to, OperandA a, Index rows, Index depth) {
  constexpr Index kPerVector = Packing::kPerWord * kLanes;
  const bool by_rows = a.column_stride == 1;
  const Index stride = by_rows ? padded_stride(ceil_div(depth, Packing::kPerWord)) : rows;
  with_dtype(a.dtype, [&](auto type) SASE_INLINED {
    const auto* from = static_cast<const typename decltype(type)::Element*>(a.data);
    if (!by_rows) {  // a last vector spills into the next row, which then overwrites it
      const auto row = [=](Index k, Index i) { return from + k * a.column_stride + i; };
      return pack_rows<Packing>(row_major(to, stride), type, row, depth, rows);
    }
    for (Index i = 0; i < rows; ++i, from += a.row_stride) {
      float* words = to + i * stride;
      Index k = 0;
      for (; k + kPerVector <= depth; k += kPerVector, words += kLanes) {
        store(words, Packing::pack_k_major(type, from + k, kPerVector));
      }
      if (k < depth) store(words, Packing::pack_k_major(type, from + k, depth - k));
    }
  });
  return by_rows ? StridedView{to, stride, 1} : StridedView{to, 1, stride};
}

// `columns` begins with a panel.
template <class Packing>
Matrix pack_b(float* memory, const OperandB& b, Range depth, Range columns) {
  const Matrix to = panels(memory, ceil_div(size(depth), Packing::kPerWord));
  if (b.kind == OperandB::kBFloat16Rows) {
    const RowPointers rows = b.rows + depth.begin;
    const auto row =
        fetching_ahead([=](Index k, Index j) { return rows[k] + columns.begin + j; }, size(depth));
    pack_rows<Packing>(to, BFloat16{}, row, size(depth), size(columns));
  } else {
    const Matrix from = b.matrix.from_panel(columns.begin).from_row(depth.begin);
    const auto row = [=](Index k, Index j) { return static_cast<const float*>(from.at(k, j)); };
    pack_rows<Packing>(to, Float32{}, row, size(depth), round_up(size(columns), kLanes));
  }
  return to;
}

template <class Packing, class Epilogue>
void converting_gemm(Matrix c, Beta beta, OperandA a, const OperandB& b, GemmSize extent,
                     const GemmOptions& options, const Epilogue& epilogue) {
  constexpr Index kPerWord = Packing::kPerWord;
  const bool packs_a = !reads_in_place<Packing>(a, extent.k), packs_b = b.kind != Packing::kBFormat;
  SASE_CHECK(options.scratch || !(packs_a || packs_b));
  SASE_CHECK(!packs_a || a.column_stride == 1 || a.row_stride == 1);
  SASE_CHECK(!packs_b || b.kind != OperandB::kBFloat16Pairs);

  const Index words = even_depth(ceil_div(extent.k, kPerWord), kKc), kc = words * kPerWord;
  const Index first = extent.first_column / kNr * kNr;
  // What only one row or column of register tiles reads is packed in blocks that stay in L1.
  const Index nc =
      packs_b && extent.m <= kMr ? kMinNc : block_width(round_up(words + 1, kMaxLanes));
  const Index most_rows = min(kL2BlockFloats, kPackedAFloats) / (words + 2 * kMaxLanes);
  const Index mc = !packs_a                                         ? extent.m
                   : a.column_stride == 1 && extent.n - first <= nc ? kMr
                   : most_rows < kNrMultiple ? kNrMultiple
                                             : most_rows / kNrMultiple * kNrMultiple;

  for (Index k = 0, block = 0; k < extent.k; k += kc, ++block) {
    const Range depth = {k, min(k + kc, extent.k)};
    const Index steps = ceil_div(size(depth), kPerWord);
    Matrix b_block = {};
    for (Index top = 0; top < extent.m; top += mc) {
      const Range rows = {top, min(top + mc, extent.m)};
      const OperandA some = a.from(top, k);
      const StridedView a_block =
          packs_a ? pack_a<Packing>(options.scratch, some, size(rows), size(depth))
                  : StridedView{some.floats().data, a.row_stride / kPerWord, a.column_stride};
      for (Index left = first; left < extent.n; left += nc) {
        const Range columns = {left, min(left + nc, extent.n)};
        if (!packs_b) {
          b_block = b.matrix.from_panel(left).from_row(k / kPerWord);
        } else if (top == 0 || extent.n - first > nc) {
          b_block = pack_b<Packing>(options.scratch + kPackedAFloats, b, depth, columns);
        }
        const Range wanted = {left == first ? extent.first_column : left, columns.end};
        each_tile_of_block(
            rows, wanted, depth, block, extent.in_order, [&](const TileRange& tile) SASE_INLINED {
              MicroKernelArgs args = args_for(tile, c, beta, a_block.from(tile.rows.begin - top, 0),
                                              b_block.from_panel(tile.columns.begin - left), steps);
              run_tile<Packing>(args, tile, options.prefetch, c, extent.k, epilogue);
            });
      }
    }
  }
}

}  // namespace
}  // namespace sase
