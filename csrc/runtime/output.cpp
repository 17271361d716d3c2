#include "runtime/output.h"

#include "runtime/buffer_cache.h"

namespace embmods {
namespace {

class CachingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (!buffer_cache::serves(bytes)) return c10::GetCPUAllocator()->allocate(bytes);
    void* data = buffer_cache::take(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data, "embmods could not allocate ", bytes, " bytes");
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, &release, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    buffer_cache::give_back(data);
  }
};

int64_t set_cache_limit(int64_t num_bytes) {
  TORCH_CHECK_VALUE(num_bytes >= 0, "num_bytes is ", num_bytes, ", expected 0 or more");
  return buffer_cache::set_limit(num_bytes);
}

}  // namespace

Tensor new_output(SymIntArrayRef sizes, ScalarType dtype, at::Device device) {
  if (!device.is_cpu()) return at::empty_symint(sizes, at::TensorOptions(device).dtype(dtype));
  // Never destroyed: storages keep a pointer to it, and may outlive static objects.
  static auto* allocator = new CachingAllocator;
  const auto allocate = [&] {
    return at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(sizes), allocator,
                                     c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, {});
  };
  try {
    return allocate();
  } catch (const c10::Error&) {
    buffer_cache::clear();
    return allocate();
  }
}

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  m.def("empty_cache() -> ()", buffer_cache::clear);
  m.def("cached_bytes() -> int", buffer_cache::cached_bytes);
  m.def("set_cache_limit(int num_bytes) -> int", set_cache_limit);
}

}  // namespace embmods
