// The kernel, compiled once per instruction set. All of it is in an anonymous namespace and uses
// no library templates, so that no code is shared between the copies.
#pragma once

#include "sweep/backward.h"
#include "sweep/delta.h"
#include "sweep/finish.h"
#include "sweep/forward.h"

namespace sase {
namespace {

constexpr Kernel kEntryPoints = {forward, finish, start_backward, turn_weights, backward, fma_loop};

}  // namespace
}  // namespace sase
