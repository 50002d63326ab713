// The recurrent layers' table of stages.
#pragma once

#include "ops/recurrent/stages/forward.h"
#include "ops/recurrent/stages/gradients.h"

namespace sase::recurrent {
namespace {

constexpr Kernel entry_points() {
  Kernel kernel{};
  kernel.pack_for_forward = pack_for_forward;
  kernel.pack_for_backward = pack_for_backward;
  kernel.quantize = quantize_weight;
  kernel.forward_step = forward_step;
  kernel.backward_round = backward_round;
  kernel.window_gradients = window_gradients;
  kernel.join_input_gradients = join_input_gradients;
  kernel.convert = convert;
  return kernel;
}

}  // namespace
}  // namespace sase::recurrent
