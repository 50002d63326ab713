// The element types that tensors may have.
#pragma once

#include "base/index.h"

namespace sase {

enum Dtype : Index { kFloat32, kBFloat16, kFloat16 };

static constexpr Index element_bytes(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

// Contiguous elements of any of them, or null.
struct TypedPointer {
  void* data;
  Dtype dtype;

  __attribute__((always_inline)) constexpr explicit operator bool() const { return data; }
};

static inline TypedPointer operator+(TypedPointer first, Index elements) {
  return {static_cast<char*>(first.data) + elements * element_bytes(first.dtype), first.dtype};
}

}  // namespace sase
