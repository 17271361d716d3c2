// Stands in for CUDA's header, so that g++ compiles the cuda/ files and runs their grids on the
// host. That checks indexing, alignment and splitting. It says nothing of races, streams or speed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#define CUDART_VERSION 13000
#define __CUDA_ARCH_LIST__ 0
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline

#undef assert
#define assert(condition) \
  ((condition) ? void() : throw std::runtime_error("device-side assertion: " #condition))

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline thread_local dim3 gridDim, blockIdx, threadIdx;

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };

inline const char* cudaGetErrorString(cudaError_t) {
  return "invalid configuration argument";
}

template <class T>
void atomicAdd(T* sum, T value) {
  *sum += value;
}

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <class Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters),
                               const Parameters& parameters) {
  const dim3 grid = config->gridDim, block = config->blockDim;
  static_assert(sizeof(Parameters) <= 32764);
  if (grid.x == 0 || grid.x > 0x7fffffff || block.x > 1024) return cudaErrorInvalidConfiguration;
  // A GPU promises no order, so this runs the threads backwards. Three blocks stand for the whole
  // grid: the kernels stride over it, and copying their parameters for each thread is slow.
  gridDim = grid.x < 3 ? grid.x : 3;
  for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {
    for (threadIdx.x = block.x; threadIdx.x-- > 0;) kernel(parameters);
  }
  return cudaSuccess;
}
