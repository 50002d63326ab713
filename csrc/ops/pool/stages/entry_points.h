// The pooling's table of stages.
#pragma once

#include "ops/pool/stages/backward.h"
#include "ops/pool/stages/delta.h"
#include "ops/pool/stages/finish.h"
#include "ops/pool/stages/forward.h"
#include "ops/pool/stages/gram.h"
#include "ops/pool/stages/merge.h"
#include "ops/pool/stages/token_gradient.h"

namespace sase::pool {
namespace {

constexpr Kernel entry_points() {
  Kernel kernel{};
  kernel.vector_width = kLanes;
  kernel.read = read;
  kernel.project = project;
  kernel.score_and_pool = score_and_pool;
  kernel.transpose_attention = transpose_attention;
  kernel.gram = gram;
  kernel.read_for_backward = read_for_backward;
  kernel.hidden_layer = hidden_layer;
  kernel.attention = attention;
  kernel.attention_gradient = attention_gradient;
  kernel.score_gradient = score_gradient;
  kernel.hidden_gradient = hidden_gradient;
  kernel.quantize_gradient = quantize_gradient;
  kernel.weight_gradient = weight_gradient;
  kernel.transpose_dz = transpose_dz;
  kernel.token_gradient = token_gradient;
  kernel.value_gradient = value_gradient;
  kernel.merge = merge;
  kernel.finish = finish;
  kernel.start_backward = start_backward;
  kernel.equilibrate_weights = equilibrate_weights;
  kernel.quantize_weight_rows = quantize_weight_rows;
  kernel.transpose_w1 = transpose_w1;
  kernel.pack_weights = pack_weights;
  kernel.convert = convert;
  return kernel;
}

}  // namespace
}  // namespace sase::pool
