#include "runtime/output.h"

#include <c10/util/safe_numerics.h>

#include "runtime/buffer_cache.h"
#include "runtime/checks.h"
#include "runtime/plan_cache.h"

namespace embmods {
namespace {

class CachingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr memory = try_allocate(bytes);
    if (memory || bytes == 0) return memory;
    buffer_cache::clear();
    memory = try_allocate(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, memory, "embmods could not allocate ", bytes, " bytes");
    return memory;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static c10::DataPtr try_allocate(size_t bytes) {
    if (!buffer_cache::serves(bytes)) {
      try {
        return c10::GetCPUAllocator()->allocate(bytes);
      } catch (const c10::Error&) {
        return {};
      }
    }
    void* data = buffer_cache::take(bytes);
    if (!data) return {};
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, &release, at::kCPU};
  }

  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    buffer_cache::give_back(data);
  }
};

// Leaves out sizes of 0, since the strides of an empty tensor can overflow too.
void check_elements(SymIntArrayRef sizes) {
  int64_t elements = 1;
  for (const SymInt& size : sizes) {
    const int64_t factor = size.is_heap_allocated() ? 1 : std::max<int64_t>(size.expect_int(), 1);
    TORCH_CHECK_VALUE(!c10::mul_overflows(elements, factor, &elements) && elements <= kMaxSize,
                      "the result has shape ", sizes, ", expected at most 2**56 elements");
  }
}

void empty_cache() {
  plan_cache::clear();
  buffer_cache::clear();
}

int64_t set_cache_limit(int64_t num_bytes) {
  TORCH_CHECK_VALUE(num_bytes >= 0, "num_bytes is ", num_bytes, ", expected 0 or more");
  return buffer_cache::set_limit(num_bytes);
}

}  // namespace

Tensor new_output(SymIntArrayRef sizes, ScalarType dtype, at::Device device) {
  check_elements(sizes);
  if (!device.is_cpu()) return at::empty_symint(sizes, at::TensorOptions(device).dtype(dtype));
  // Never destroyed: storages keep a pointer to it, and may outlive static objects.
  static auto* allocator = new CachingAllocator;
  return at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(sizes), allocator,
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, {});
}

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  m.def("empty_cache() -> ()", empty_cache);
  m.def("cached_bytes() -> int", buffer_cache::cached_bytes);
  m.def("set_cache_limit(int num_bytes) -> int", set_cache_limit);
}

}  // namespace embmods
