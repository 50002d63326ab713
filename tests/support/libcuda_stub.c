// A libcuda.so.1 that accepts every call, runs nothing, and counts launches.
#include "cuda.h"

long launches, programs, last_stream;
int shared_bytes, processors;

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** args, void** extra) {
  launches++;
  programs += config->gridDimX;
  last_stream = (long)config->hStream;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      *value = shared_bytes;
      break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      *value = processors;
      break;
    default:
      *value = 32;
  }
  return CUDA_SUCCESS;
}

#define GIVES(result, value) \
  {                          \
    *result = value;         \
    return CUDA_SUCCESS;     \
  }
#define ACCEPTS \
  { return CUDA_SUCCESS; }

// clang-format off
CUresult cuFuncGetAttribute(int* v, CUfunction_attribute a, CUfunction f) GIVES(v, a == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
CUresult cuPointerGetAttribute(void* v, CUpointer_attribute a, CUdeviceptr p) GIVES((CUdeviceptr*)v, p)
CUresult cuGetErrorString(CUresult error, const char** text) GIVES(text, "the stand-in")
CUresult cuDriverGetVersion(int* version) GIVES(version, CUDA_VERSION)
CUresult cuDeviceGet(CUdevice* device, int index) GIVES(device, index)
CUresult cuCtxGetDevice(CUdevice* device) GIVES(device, 0)
CUresult cuCtxGetCurrent(CUcontext* context) GIVES(context, (CUcontext)1)
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice d) GIVES(context, (CUcontext)1)
CUresult cuCtxGetLimit(size_t* value, CUlimit limit) GIVES(value, 0)
CUresult cuModuleLoadData(CUmodule* module, const void* image) GIVES(module, (CUmodule)1)
CUresult cuModuleGetFunction(CUfunction* f, CUmodule m, const char* name) GIVES(f, (CUfunction)1)
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus* status) GIVES(status, CU_STREAM_CAPTURE_STATUS_NONE)
CUresult cuInit(unsigned flags) ACCEPTS
CUresult cuModuleUnload(CUmodule module) ACCEPTS
CUresult cuCtxSetCurrent(CUcontext context) ACCEPTS
CUresult cuCtxSetLimit(CUlimit limit, size_t value) ACCEPTS
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute a, int value) ACCEPTS
CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config) ACCEPTS
