// Hands a plan to the kernel for its device.
#pragma once

#include "common/element.h"
#include "common/kernel.h"
#include "runtime/torch.h"

namespace embmods {

// Throws where the library has no kernels for the device.
Target target_for(at::Device device);

class TorchServices final : public Services {
 public:
  explicit TorchServices(at::Device device);
  void* stream() override;
  void running_sums(int64_t* values, int64_t count) override;
  Sorted stable_sort(Ints keys, int64_t count) override;

 private:
  void* scratch_bytes(int64_t bytes) override;
  Tensor as_tensor(Ints values, int64_t count) const;

  at::Device device_;
  c10::OptionalDeviceGuard guard_;
  // torch reuses freed device memory only for later work on the same stream, so these may go
  // while the kernels that read them are still queued.
  Tensors temporaries_;
};

// These two return false on a fault in the data.
template <class Plan>
[[nodiscard]] bool launch_on_cpu(const Plan& plan) {
  const Target target = target_for(at::kCPU);
  TorchServices services(at::kCPU);
#if defined(__x86_64__)
  if (target == Target::avx512) return run<Target::avx512>(plan, services);
  if (target == Target::avx2) return run<Target::avx2>(plan, services);
#endif
  TORCH_INTERNAL_ASSERT(target == Target::baseline);
  return run<Target::baseline>(plan, services);
}

template <class Plan>
[[nodiscard]] bool launch(const Plan& plan, at::Device device) {
  [[maybe_unused]] const Target target = target_for(device);
#if defined(EMBMODS_WITH_CUDA)
  if (target == Target::cuda) {
    TorchServices services(device);
    return run<Target::cuda>(plan, services);
  }
#endif
  return launch_on_cpu(plan);
}

// Ends the search for a fault that a kernel reported, should it find none.
[[noreturn]] void fail_on_changed_data();

inline Dtype kernel_dtype(ScalarType dtype) {
  if (dtype == at::kFloat) return Dtype::float32;
  if (dtype == at::kBFloat16) return Dtype::bfloat16;
  if (dtype == at::kHalf) return Dtype::half;
  return dtype == at::kDouble ? Dtype::float64 : Dtype::byte;
}

// These two take a 1-D tensor.
inline Ints as_ints(const Tensor& tensor) {
  return {tensor.const_data_ptr(), tensor.strides()[0], tensor.scalar_type() == at::kLong};
}

inline Floats as_floats(const Tensor& tensor) {
  return {tensor.const_data_ptr(), tensor.strides()[0], kernel_dtype(tensor.scalar_type())};
}

}  // namespace embmods
