// The kernel, compiled once per instruction set. All of it is in an anonymous namespace and uses
// no library templates, so that no code is shared between the copies.
#pragma once

#include "sweep/backward.h"
#include "sweep/delta.h"
#include "sweep/finish.h"
#include "sweep/forward.h"

namespace sase {
namespace {

constexpr Kernel entry_points() {
  Kernel kernel{};
  kernel.read = read;
  kernel.project = project;
  kernel.pool = pool;
  kernel.read_for_backward = read_for_backward;
  kernel.hidden_layer = hidden_layer;
  kernel.attention = attention;
  kernel.attention_gradient = attention_gradient;
  kernel.score_gradient = score_gradient;
  kernel.hidden_gradient = hidden_gradient;
  kernel.round_gradient = round_gradient;
  kernel.weight_gradient = weight_gradient;
  kernel.token_gradient = token_gradient;
  kernel.value_gradient = value_gradient;
  kernel.finish = finish;
  kernel.start_backward = start_backward;
  kernel.balance_weights = balance_weights;
  kernel.round_weight_rows = round_weight_rows;
  kernel.turn_weights = turn_weights;
  kernel.fma_loop = fma_loop;
  return kernel;
}

// Made while compiling: code that ran on loading could use instructions that the CPU lacks.
constexpr Kernel kEntryPoints = entry_points();

}  // namespace
}  // namespace sase
