// What the CPU at hand can do, with the operating system's leave.
#pragma once

#include "base/index.h"

namespace sase {

struct CpuFeatures {
  bool avx2;    // with FMA and F16C
  bool avx512;  // F, BW and VL
  bool avx_vnni, avx512_vnni;
  bool avx512_bf16;
  bool fast_vdpbf16ps;  // it does twice an FMA's multiply-adds per cycle: on AMD, and not on Intel
  bool fast_vpmaddwd;   // it and vpaddd have pipes of their own, as from Zen 3 on
  Index l2_bytes = 1 << 20;  // of one core
};

const CpuFeatures& cpu_features();

}  // namespace sase
