// The register tile that every product runs on.
//
// A `Dot` is an arithmetic. It has the type of its sums (Lanes), says whether they need scales
// (kScaled), and has `broadcast` and `multiply_add`, which does sums[j] += a b[j] for one row.
// Every arithmetic reads 32-bit words: a float, or kPerWord = 2 16-bit numbers that are neighbours
// in depth.
#pragma once

#include "gemm/epilogue.h"

namespace sase {
namespace {

// Up to kMr rows of A and C, and up to kNr columns of B and C. Pass it by reference: copying
// it stalls on store forwarding, for as long as a tile with a small k takes.
struct MicroKernelArgs {
  StridedView a;
  const float* b;  // read in whole vectors
  float* c;
  Index b_stride, c_stride;
  Index steps;           // words of the depth
  Beta beta;             // with scales, only kOverwrite or kAccumulate
  Index last_lanes;      // of C's last vector; fewer than kLanes only where stores can be masked
  const char* prefetch;  // cache lines to fetch meanwhile, one for every kStepsPerLine steps
  Index lines;
  const float *a_scales, *b_scales;  // of integers: what 1 stands for in each row and column
  bool in_order;                     // see summed_in_order
  Index row, column;                 // of C, for the epilogue
};

constexpr Index kLineBytes = 64, kStepsPerLine = 4;

// `Contiguous` says that A's rows and B's panel are. Steps then need no pointer arithmetic, which
// counts where a core shares its decoder with another thread.
template <class Dot, int Rows, int Vectors, bool Contiguous = false, class Epilogue = NoEpilogue>
__attribute__((noinline)) void micro_kernel(const MicroKernelArgs& args, Epilogue epilogue) {
  // One or two rows alone would wait on FMA latency, so each keeps several partial sums.
  constexpr int kWays = Rows <= 2 ? 4 / Rows : 1;
  using Lanes = typename Dot::Lanes;
  Lanes sums[kWays][Rows][Vectors] = {};
  const float *a = args.a.data, *b = args.b;
  const Index a_row = args.a.row_stride, a_step = Contiguous ? 1 : args.a.column_stride;
  const Index b_step = Contiguous ? kNr : args.b_stride;

  const auto step = [&](Lanes(&sum)[Rows][Vectors]) SASE_INLINED {
    Lanes row[Vectors];
    SASE_UNROLL
    for (int j = 0; j < Vectors; ++j) row[j] = load<Lanes>(b + j * kLanes);
    SASE_UNROLL
    for (int i = 0; i < Rows; ++i) Dot::multiply_add(sum[i], Dot::broadcast(a + i * a_row), row);
    a += a_step;
    b += b_step;
#ifdef __clang__  // it would make each row's address from the last one's, in a chain of additions
    if constexpr (!Contiguous) asm("" : "+r"(a));
#endif
    if constexpr (Contiguous)
      asm volatile("" ::: "memory");  // GCC would mix steps, and run out of registers
  };
  // C may be far out in the caches. At float32's rate the CPU finds a row's other lines in time.
  constexpr int kFirstFetched = Dot::kPerWord == 1 ? Vectors * kLanes - 1 : 0;
  if (Epilogue::kStoresC || args.beta.values) {
    SASE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      SASE_UNROLL
      for (int j = Vectors * kLanes - 1; j >= kFirstFetched; j -= kMaxLanes) {
        __builtin_prefetch(args.c + i * args.c_stride + j, 1);
      }
    }
  }
  Index left = args.steps;
  if constexpr (Rows == kMr) {
    const char *line = args.prefetch, *const end = line + args.lines * kLineBytes;
    for (left -= args.lines * kStepsPerLine; line != end; line += kLineBytes) {
      __builtin_prefetch(line, 0, 2);
      SASE_UNROLL
      for (int k = 0; k < kStepsPerLine; ++k) step(sums[0]);
    }
  }
  if constexpr (Rows == kMr && Dot::kInAssembly) {  // in the last loop GCC copies the sums
    for (; left >= kStepsPerLine; left -= kStepsPerLine) {
      SASE_UNROLL
      for (int k = 0; k < kStepsPerLine; ++k) step(sums[0]);
    }
  }
  if constexpr (kWays > 1) {
    for (; !args.in_order && left >= kWays; left -= kWays) {
      SASE_UNROLL
      for (int way = 0; way < kWays; ++way) step(sums[way]);
    }
  }
#pragma GCC unroll 2
  for (; left > 0; --left) step(sums[0]);

  const Beta beta = args.beta;
  float* c = args.c;
  const float *a_scales = args.a_scales, *b_scales = args.b_scales;
  const Index c_stride = args.c_stride, last_lanes = args.last_lanes;
  const auto lanes = [=](int j) { return kMasks && j + 1 == Vectors ? last_lanes : kLanes; };
  SASE_UNROLL
  for (int i = 0; i < Rows; ++i, c += c_stride) {
    Vec values[Vectors];
    SASE_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      Lanes sum = sums[0][i][j];
      SASE_UNROLL
      for (int way = 1; way < kWays; ++way) sum += sums[way][i][j];
      const auto old = [&]() SASE_INLINED {
        return read_lanes<Float32>(c + j * kLanes, 1, lanes(j));
      };
      if constexpr (Dot::kScaled) {
        const Vec scaled = __builtin_convertvector(sum, Vec) * load(b_scales + j * kLanes);
        values[j] = unfused(scaled * a_scales[i]) + (beta.values ? old() : Vec{});
      } else {
        values[j] = beta.values ? sum + beta.values[i * beta.stride] * old() : sum;
      }
    }
    epilogue(values, args.row + i, args.column);
    if constexpr (!Epilogue::kStoresC) continue;
    SASE_UNROLL
    for (int j = 0; j < Vectors; ++j) write_lanes<Float32>(c + j * kLanes, values[j], lanes(j));
  }
}

SASE_INLINE bool is_contiguous(const MicroKernelArgs& args) {
  return args.a.column_stride == 1 && args.b_stride == kNr;
}

template <class Dot, int... I>
SASE_INLINE void run_micro_kernel(const MicroKernelArgs& args, Index rows, Index vectors,
                                  std::integer_sequence<int, I...>) {
  static constexpr void (*kTable[])(const MicroKernelArgs&, NoEpilogue) = {
      micro_kernel<Dot, I / kNrVectors + 1, I % kNrVectors + 1>...};
  if (rows == kMr && vectors > 1 && is_contiguous(args)) {
    return vectors == kNrVectors ? micro_kernel<Dot, kMr, kNrVectors, true>(args, {})
                                 : micro_kernel<Dot, kMr, 2, true>(args, {});
  }
  kTable[(rows - 1) * kNrVectors + vectors - 1](args, {});
}

// One register tile of any size. Without masked stores, a last vector that C only partly has goes
// through a copy. That changes `args`, which serve for one tile only.
template <class Dot>
SASE_INLINE void multiply_tile(MicroKernelArgs& args, Index rows, Index columns) {
  constexpr std::make_integer_sequence<int, kMr * kNrVectors> kShapes;
  const Index vectors = ceil_div(columns, kLanes);
  args.last_lanes = columns - (vectors - 1) * kLanes;
  if (kMasks || columns % kLanes == 0) return run_micro_kernel<Dot>(args, rows, vectors, kShapes);

  float edge[kMr][kNr];
  float* c = args.c;
  const Index c_stride = args.c_stride;
  const Beta betas = args.beta;
  args.c = edge[0];
  args.c_stride = kNr;
  args.beta = kOverwrite;
  run_micro_kernel<Dot>(args, rows, vectors, kShapes);
  for (Index i = 0; i < rows; ++i, c += c_stride) {
    const float* beta = betas.from_row(i).values;
    for (Index j = 0; j < columns; j += kLanes) {
      Vec sum = load(edge[i] + j);
      if (beta) sum += *beta * read_lanes<Float32>(c + j, 1, columns - j);
      write_lanes<Float32>(c + j, sum, columns - j);
    }
  }
}

}  // namespace
}  // namespace sase
