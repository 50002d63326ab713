#include "platform/cpu.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace sase {
namespace {

CpuFeatures detect() {
  CpuFeatures has{};
  has.l2_bytes = 1 << 20;
#ifdef __x86_64__
  unsigned a = 0, b, c, d;
  __get_cpuid_count(7, 1, &a, &b, &c, &d);  // what older compilers cannot ask for by name
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  has.avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  has.avx_vnni = a >> 4 & 1;
  has.avx512_vnni = __builtin_cpu_supports("avx512vnni");
  has.avx512_bf16 = has.avx512 && a >> 5 & 1;
  has.fast_vdpbf16ps = has.avx512_bf16 && __builtin_cpu_is("amd");
  has.fast_vpmaddwd = __builtin_cpu_supports("vpclmulqdq");  // which came with the same cores
  if (__get_cpuid(0x80000006, &a, &b, &c, &d) && c >> 16) has.l2_bytes = (c >> 16) * 1024L;
#endif
  return has;
}

}  // namespace

const CpuFeatures& cpu_features() {
  static const CpuFeatures features = detect();
  return features;
}

}  // namespace sase
