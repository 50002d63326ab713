// Wine 8 lacks this Windows library, from which every Rust extension takes its random numbers.
int SystemFunction036(void* buffer, unsigned bytes);  // RtlGenRandom

__declspec(dllexport) int ProcessPrng(void* buffer, unsigned long long bytes) {
  return SystemFunction036(buffer, (unsigned)bytes) & 0xff;
}
