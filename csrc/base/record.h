// Structs that mirror Python's named tuples. Each is made from one list of its fields.
#pragma once

#include "base/dtype.h"

// A struct with the fields, whose each_field calls visit(name, field) on every one.
#define SASE_MEMBER(type, name) type name;
#define SASE_VISIT(type, name) visit(#name, name);
#define SASE_RECORD(Name, FIELDS)  \
  struct Name {                    \
    FIELDS(SASE_MEMBER)            \
    template <class Visit>         \
    void each_field(Visit visit) { \
      FIELDS(SASE_VISIT)           \
    }                              \
  }

namespace sase {

// A field for a tensor [batch, n, width] with any strides. All other tensors are contiguous.
struct Tokens {
  const void* data;
  Index batch_stride, token_stride, feature_stride;  // in elements
};

// Whether neighbouring tokens, and not a token's features, are neighbours in memory.
static constexpr bool channels_first(const Tokens& tensor) {
  return tensor.token_stride == 1 && tensor.feature_stride != 1;
}

}  // namespace sase
