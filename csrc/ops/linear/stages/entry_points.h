// The linear layer's table of stages.
#pragma once

#include "ops/linear/stages/backward.h"

namespace sase::linear {
namespace {

constexpr Kernel entry_points() { return {forward, backward, convert}; }

}  // namespace
}  // namespace sase::linear
