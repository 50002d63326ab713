#include "platform/cpu.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace sase {
namespace {

#ifdef __x86_64__

// Not __builtin_cpu_supports, whose table is in a library that some toolchains lack.
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // all zero for a leaf that the CPU lacks
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool all_set(unsigned word, unsigned bits) { return (word & bits) == bits; }

// XCR0: the registers that the operating system saves.
unsigned saved_registers() {
  unsigned low = 0, high;
  if (Cpuid(1).ecx & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

void detect(CpuFeatures& has) {
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6, kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5;
  const Cpuid basic(1), extended(7), more(7, 1);
  const unsigned saved = saved_registers();
  has.avx2 = all_set(saved, kYmm) && all_set(basic.ecx, bit_AVX | bit_FMA | bit_F16C) &&
             extended.ebx & bit_AVX2;
  has.avx512 = has.avx2 && all_set(saved, kZmm) &&
               all_set(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL);
  has.avx_vnni = more.eax & kAvxVnni;
  has.avx512_vnni = extended.ecx & bit_AVX512VNNI;
  has.avx512_bf16 = has.avx512 && more.eax & kAvx512Bf16;
  has.fast_vdpbf16ps = has.avx512_bf16 && Cpuid(0).ebx == signature_AMD_ebx;
  has.fast_vpmaddwd = extended.ecx & bit_VPCLMULQDQ;  // which came with the same cores
  if (const Index kib = Cpuid(0x80000006).ecx >> 16) has.l2_bytes = kib * 1024;
}

#else

void detect(CpuFeatures&) {}

#endif

}  // namespace

const CpuFeatures& cpu_features() {
  static const CpuFeatures features = [] {
    CpuFeatures has{};
    detect(has);
    return has;
  }();
  return features;
}

}  // namespace sase
