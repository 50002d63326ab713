#include "ops/pool/driver/precision.h"

#include "ops/pool/driver/plan.h"

namespace sase::pool {
namespace {

// What quantising costs, as the multiply-adds that repay it on VNNI. Measured, and given a margin.
constexpr Index kWorkPerWeight = 192;
constexpr Index kWorkPerFeature = 56, kWorkPerUnit = 32;  // of each token
constexpr Index kWithoutVnni = 3;                         // times as many
// With hops that take this many times the projection's work, no gain would be noticed.
constexpr Index kMaxHopWork = 2;

// With fewer hops, converting a product's other operand to bfloat16 takes longer than it saves.
constexpr Index kMinBFloat16Hops = 8;

// The GEMM widens 16-bit weights again for every tile. Past these, that takes longer than a copy
// which stays in L2.
constexpr Index kMinTilesToWiden = 4, kMaxFloatsToWiden = 1 << 17;

bool weights_are(Dtype dtype, const Inputs& in) {
  const auto is = [=](TypedPointer weight) { return !weight || weight.dtype == dtype; };
  return is(in.w1) && is(in.gate_weight) && is(in.w2);
}

bool repays(Arithmetic arithmetic, const Call& call, Index tokens) {
  const Index weights = projection_work(call);
  if (arithmetic == kFloat32Fma || hop_work(call) > kMaxHopWork * weights) return false;
  const Index quantizing =
      weights * kWorkPerWeight + tokens * (call.d * kWorkPerFeature + call.units * kWorkPerUnit);
  return tokens * weights > quantizing * (arithmetic == kInt16Vnni ? 1 : kWithoutVnni);
}

Equilibration take_equilibration(Workspace& workspace, Index count) {
  return {workspace.take(count), workspace.take(count)};
}

// To float32, or from it.
void convert_parameter(const Kernel& kernel, TypedPointer& parameter, Index count, Dtype dtype,
                       Workspace& workspace, Index threads) {
  if (!parameter || parameter.dtype == dtype) return;
  const Index floats = ceil_div(count * element_bytes(dtype), element_bytes(kFloat32));
  const TypedPointer copy = {workspace.take(floats), dtype};
  parallel_ranges(count, 1, threads, [&](Index begin, Index end) {
    kernel.convert(copy + begin, parameter + begin, end - begin);
  });
  parameter = copy;
}

}  // namespace

void cast_parameters(const Kernel& kernel, Call& call, Workspace& workspace, Index threads) {
  if (!call.casts_weights) return;
  const auto cast = [&](TypedPointer& parameter, Index count) {
    convert_parameter(kernel, parameter, count, call.dtype, workspace, threads);
  };
  Inputs& in = call.in;
  cast(in.b1, call.da);
  cast(in.gate_bias, call.da);
  cast(in.b2, call.r);
  cast(in.w1, call.da * call.d);
  cast(in.gate_weight, call.da * call.d);
  cast(in.w2, call.r * call.da);
}

void choose_arithmetic(FastestArithmetic fastest, Call& call, Index tokens) {
  const bool int16 = call.tf32 && call.in.w1 && tokens > 0;
  const bool bfloat16 = call.dtype == kBFloat16 && weights_are(kBFloat16, call.in) &&
                        (is_bfloat16(fastest.bfloat16) || call.always_bfloat16);
  call.arithmetic = call.hop_arithmetic = kFloat32Fma;
  if (int16 && (call.always_int16 || (!bfloat16 && repays(fastest.tf32, call, tokens)))) {
    call.arithmetic = fastest.tf32 == kInt16Vnni ? kInt16Vnni : kInt16Madd;
  } else if (bfloat16) {
    call.arithmetic = is_bfloat16(fastest.bfloat16) ? fastest.bfloat16 : kBFloat16Model;
    if (call.r >= kMinBFloat16Hops) call.hop_arithmetic = call.arithmetic;
  }
}

void widen_parameters(const Kernel& kernel, Call& call, Index tokens, Workspace& workspace,
                      Index threads) {
  const auto widen = [&](TypedPointer& parameter, Index count) {
    convert_parameter(kernel, parameter, count, kFloat32, workspace, threads);
  };
  Inputs& in = call.in;
  widen(in.b1, call.da);
  widen(in.gate_bias, call.da);
  widen(in.b2, call.r);
  const bool faster = call.arithmetic == kFloat32Fma && tokens > kMinTilesToWiden * kTile &&
                      projection_work(call) + call.r * call.da <= kMaxFloatsToWiden;
  if (!faster && !is_int16(call.arithmetic) && weights_are(call.dtype, in)) return;
  widen(in.w1, call.da * call.d);
  widen(in.gate_weight, call.da * call.d);
  widen(in.w2, call.r * call.da);
}

void quantize_weights(const Kernel& kernel, Call& call, bool projects, Workspace& workspace,
                      Threads threads) {
  if (!is_int16(call.arithmetic) || !(projects || call.grad.h)) return;
  Int16Weights& to = call.int16;
  if (projects) {
    to.by_feature = take_equilibration(workspace, call.d);
    to.max_error = workspace.take(1);
    to.rows = workspace.take(int16_matrix_floats(call.units, call.d));
  }
  if (call.grad.h) {
    to.by_unit = take_equilibration(workspace, call.units);
    to.columns = workspace.take(int16_matrix_floats(call.d, call.units));
  }
  const auto on_all_threads = [&](void (*step)(const Call&, ThreadShare)) {
    parallel_for(threads.working, threads,
                 [&](Index part, Index) { step(call, {part, threads.working}); });
  };
  on_all_threads(kernel.equilibrate_weights);
  if (projects) on_all_threads(kernel.quantize_weight_rows);
}

}  // namespace sase::pool
