// The line between operators, which know torch, and kernels, which see only a plan.
#pragma once

#include "common/element.h"

namespace embmods {

enum class Target { baseline, avx2, avx512, cuda };

// What a kernel may ask of torch. Memory is on the plan's device, and lasts for the call.
class Services {
 public:
  struct Sorted {
    Ints keys;
    const int64_t* positions;
  };

  virtual void* stream() = 0;
  // Replaces each value by the sum up to and including it.
  virtual void running_sums(int64_t* values, int64_t count) = 0;
  virtual Sorted stable_sort(Ints keys, int64_t count) = 0;

  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * sizeof(T)));
  }

 protected:
  ~Services() = default;
  virtual void* scratch_bytes(int64_t bytes) = 0;
};

// Each cpu/ and cuda/ file specialises this. It returns false on a fault in the data, such as an
// index out of range, which the operator then explains. CUDA kernels assert instead.
template <Target target, class Plan>
bool run(const Plan& plan, Services& services);

// About what a core keeps in its own cache. Fetching less than this ahead costs more than it saves.
constexpr int64_t kCachedBytes = 512 << 10;
// Outputs from this size on do not stay in the cache for their reader.
constexpr int64_t kStreamedBytes = 10 << 20;

// How many of torch's threads are worth waking for work that is like copying `bytes`.
int64_t threads_for(int64_t bytes);

// Calls `body(context, share)` for each share in [0, shares), on torch's threads.
void run_shares(int64_t shares, void (*body)(void* context, int64_t share), void* context);

// The CUDA toolkit and architectures that the kernels were compiled for.
const char* cuda_build();

}  // namespace embmods
