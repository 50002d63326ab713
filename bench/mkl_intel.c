// Preloaded while the pooling's figures are recorded, so that torch is a fair peer on AMD. MKL asks
// this before it takes its AVX2 and AVX-512 code, which on Zen 3 is twice as fast at narrow
// products.
int mkl_serv_intel_cpu_true(void) { return 1; }
