// Launching kernels, for cuda/ files. A kernel is a struct with a call operator for one thread.
// Threads never wait for each other: there is no shared memory, barrier or warp exchange.
#pragma once

// Faults in the data end in a device-side assertion in every build.
#undef NDEBUG
#include <cassert>
// After <cassert>, as the tests' simulated grid replaces `assert` there.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "common/element.h"
#include "common/kernel.h"

#define EMBMODS_DEVICE __device__ __forceinline__

namespace embmods {
namespace {

constexpr int64_t kBlockThreads = 256;
constexpr int64_t kMaxBlocks = 0x7fffffff;
// About as many threads as the largest GPUs hold at once. Beyond it, each takes more work.
constexpr int64_t kThreadsToFill = 1 << 18;

// Descriptors travel in the kernel's parameters, so a launch needs no upload and a CUDA graph
// keeps its own copy. Small launches use a small size, since the driver copies all of it.
constexpr int64_t kKernelBytes = 512;
constexpr int64_t kListBytes = (CUDART_VERSION >= 12010 ? 32760 : 4096) - kKernelBytes;
constexpr int64_t kSmallListBytes = (CUDART_VERSION >= 12010 ? 8192 : 4096) - kKernelBytes;

template <class T>
struct List {
  const T* items;
  int32_t size;

  EMBMODS_DEVICE const T& operator[](int64_t i) const { return items[i]; }

  // The last item whose `start` is at most `position`. The first must be such a one.
  EMBMODS_DEVICE const T& holding(int64_t position, int64_t T::* start) const {
    int32_t at = 0;
    for (int32_t candidates = size; candidates > 1; candidates -= candidates / 2) {
      if (items[at + candidates / 2].*start <= position) at += candidates / 2;
    }
    return items[at];
  }
};

template <class Kernel, int64_t list_bytes, class... Items>
struct Parameters {
  Kernel kernel;
  int64_t threads;
  int32_t starts[sizeof...(Items) + 1];
  int32_t sizes[sizeof...(Items) + 1];
  alignas(8) char lists[list_bytes];

  template <size_t... n>
  EMBMODS_DEVICE void run(int64_t thread, std::index_sequence<n...>) const {
    kernel(thread, List<Items>{reinterpret_cast<const Items*>(lists + starts[n]), sizes[n]}...);
  }
};

// Naming a number of resident blocks stops the compiler from spilling registers to fit more.
template <class Kernel, int64_t list_bytes, class... Items>
__global__ void __launch_bounds__(kBlockThreads, 2)
    run_threads(const __grid_constant__ Parameters<Kernel, list_bytes, Items...> parameters) {
  const int64_t step = gridDim.x * kBlockThreads;
  for (int64_t t = blockIdx.x * kBlockThreads + threadIdx.x; t < parameters.threads; t += step) {
    parameters.run(t, std::index_sequence_for<Items...>());
  }
}

template <class... Items>
int64_t bytes_of(const std::vector<Items>&... lists) {
  static_assert(((sizeof(Items) % 8 == 0) && ...));
  return (0 + ... + static_cast<int64_t>(lists.size() * sizeof(Items)));
}

template <int64_t list_bytes, class Kernel, class... Items>
void launch_with_room(Services& services, const Kernel& kernel, int64_t threads,
                      const std::vector<Items>&... lists) {
  Parameters<Kernel, list_bytes, Items...> parameters{kernel, threads, {}, {}, {}};
  static_assert(sizeof parameters <= list_bytes + kKernelBytes);
  if constexpr (sizeof...(Items) > 0) {
    if (bytes_of(lists...) > list_bytes) throw std::logic_error("too many kernel descriptors");
    int n = 0;
    const auto append = [&](const auto& list) {
      const int64_t bytes = bytes_of(list);
      if (bytes > 0) memcpy(parameters.lists + parameters.starts[n], list.data(), bytes);
      parameters.sizes[n] = static_cast<int32_t>(list.size());
      parameters.starts[n + 1] = parameters.starts[n] + static_cast<int32_t>(bytes);
      ++n;
    };
    (append(lists), ...);
  }
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(lesser(divide_up(threads, kBlockThreads), kMaxBlocks));
  config.blockDim = kBlockThreads;
  config.stream = static_cast<cudaStream_t>(services.stream());
  void (*const entry)(decltype(parameters)) = run_threads<Kernel, list_bytes, Items...>;
  const cudaError_t error = cudaLaunchKernelEx(&config, entry, parameters);
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("embmods could not launch a CUDA kernel: ") +
                             cudaGetErrorString(error) + ". It was built with " + cuda_build());
  }
}

// Queues kernel(thread, lists...) for each thread in [0, threads). The lists fit in kListBytes.
template <class Kernel, class... Items>
void launch_threads(Services& services, const Kernel& kernel, int64_t threads,
                    const std::vector<Items>&... lists) {
  if (threads == 0) return;
  if constexpr (sizeof...(Items) == 0) {
    launch_with_room<8>(services, kernel, threads);
  } else if (bytes_of(lists...) <= kSmallListBytes) {
    launch_with_room<kSmallListBytes>(services, kernel, threads, lists...);
  } else {
    launch_with_room<kListBytes>(services, kernel, threads, lists...);
  }
}

// Calls body(part) on the fewest parts of `items` that each fit a launch.
template <class Item, class Body>
void for_each_launch(const std::vector<Item>& items, Body body) {
  constexpr size_t capacity = kListBytes / sizeof(Item);
  std::vector<Item> part;
  for (size_t first = 0; first < items.size(); first += capacity) {
    part.assign(items.data() + first, items.data() + lesser(first + capacity, items.size()));
    body(part);
  }
}

// Gives each item `threads_of(item)` threads, from its `first_thread` on.
template <class Kernel, class Item, class Threads>
void launch_items(Services& services, const Kernel& kernel, const std::vector<Item>& items,
                  Threads threads_of) {
  for_each_launch(items, [&](std::vector<Item>& part) {
    int64_t threads = 0;
    for (Item& item : part) {
      item.first_thread = threads;
      threads += threads_of(item);
    }
    launch_threads(services, kernel, threads, part);
  });
}

// Stores a value known to fit, as int64 or as int32.
EMBMODS_DEVICE void store_int(void* ints, bool wide, int64_t i, int64_t value) {
  if (wide) {
    static_cast<int64_t*>(ints)[i] = value;
  } else {
    static_cast<int32_t*>(ints)[i] = static_cast<int32_t>(value);
  }
}

}  // namespace
}  // namespace embmods
