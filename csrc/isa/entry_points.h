// The kernels, for the instruction set that includes this. All of them are in anonymous namespaces
// and use no library templates, so that no code is shared between the copies.
#pragma once

#include "gemm/standalone.h"
#include "isa/list.h"
#include "ops/linear/stages/entry_points.h"
#include "ops/pool/stages/entry_points.h"
#include "ops/recurrent/stages/entry_points.h"

namespace sase {

// Made while compiling: code that ran on loading could use instructions that the CPU lacks.
constexpr Kernels kEntryPoints = {standalone_gemm(), pool::entry_points(),
                                  recurrent::entry_points(), linear::entry_points()};

}  // namespace sase
