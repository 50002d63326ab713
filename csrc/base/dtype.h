// The element types that tensors may have.
#pragma once

#include "base/index.h"

namespace sase {

enum Dtype : Index { kFloat32, kBFloat16, kFloat16 };

static constexpr Index element_bytes(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

}  // namespace sase
