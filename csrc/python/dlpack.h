// The part of DLPack 1's C interface that describes a tensor in place. It is how C code may read a
// tensor's shape without linking torch. The standard fixes these layouts.
#pragma once

#include <cstdint>

namespace sase::dlpack {

struct Tensor {
  void* data;
  std::int32_t device_type, device_index;
  std::int32_t axes;
  std::uint8_t dtype_code, bits;
  std::uint16_t lanes;
  const std::int64_t *sizes, *strides;  // strides count elements
  std::uint64_t byte_offset;
};

// What the capsule in a tensor class's __dlpack_c_exchange_api__ points to.
struct ExchangeApi {
  std::uint32_t major_version, minor_version;
  void* not_used[4];
  int (*view)(void* python_tensor, Tensor* out);  // may be null; 0, or sets a Python error
};

}  // namespace sase::dlpack
