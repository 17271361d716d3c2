#include "runtime/launch.h"

#include "runtime/output.h"

namespace embmods {
namespace {

// Waking a thread costs about as much as copying this much.
constexpr int64_t kBytesPerThread = 64 << 10;

// Follows torch's own choice, and so ATEN_CPU_CAPABILITY.
Target cpu_target() {
#if defined(EMBMODS_SIMULATED_GRID)
  if (std::getenv("EMBMODS_SIMULATE_CUDA")) return Target::cuda;
#endif
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return Target::avx512;
  return capability == "AVX2" ? Target::avx2 : Target::baseline;
}

std::tuple<std::string, std::string> kernel_paths() {
  const char* const names[] = {"baseline", "AVX2", "AVX-512", "simulated CUDA grid"};
#if defined(EMBMODS_WITH_CUDA)
  const char* cuda = cuda_build();
#else
  const char* cuda = "not built: nvcc was not found, or EMBMODS_CUDA is 0";
#endif
  return {names[static_cast<int>(target_for(at::kCPU))], cuda};
}

}  // namespace

Target target_for(at::Device device) {
  static const Target cpu = cpu_target();
  if (device.is_cpu()) return cpu;
  TORCH_CHECK_VALUE(device.is_cuda(), "the inputs are on ", device, ", expected cpu or cuda");
#if !defined(EMBMODS_WITH_CUDA)
  TORCH_CHECK(false,
              "embmods was built without CUDA kernels: install the CUDA toolkit, put its nvcc on "
              "PATH or set CUDA_HOME, and the next `import embmods` builds them");
#endif
  return Target::cuda;
}

TorchServices::TorchServices(at::Device device) : device_(device) {
  if (!device.is_cpu()) guard_.reset_device(device);
}

void* TorchServices::stream() {
  if (device_.is_cpu()) return nullptr;
  return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).native_handle();
}

void* TorchServices::scratch_bytes(int64_t bytes) {
  return temporaries_.emplace_back(new_output({bytes}, at::kByte, device_)).mutable_data_ptr();
}

Tensor TorchServices::as_tensor(Ints values, int64_t count) const {
  return at::for_blob(const_cast<void*>(values.data), {count})
      .options(at::TensorOptions(device_).dtype(values.wide ? at::kLong : at::kInt))
      .target_device(device_)
      .make_tensor();
}

void TorchServices::running_sums(int64_t* values, int64_t count) {
  if (count > 0) as_tensor({values, 1, true}, count).cumsum_(0);
}

Services::Sorted TorchServices::stable_sort(Ints keys, int64_t count) {
  auto [sorted, positions] = as_tensor(keys, count).sort(std::optional<bool>(true), 0, false);
  temporaries_.insert(temporaries_.end(), {sorted, positions});
  return {as_ints(sorted), positions.const_data_ptr<int64_t>()};
}

int64_t threads_for(int64_t bytes) {
  if (bytes < 2 * kBytesPerThread) return 1;
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return std::min<int64_t>(threads, bytes / kBytesPerThread);
}

// torch's C entry point uses its thread pool with no OpenMP flags or second runtime on our side.
void run_shares(int64_t shares, void (*body)(void*, int64_t), void* context) {
  std::pair call(body, context);
  const auto range = [](int64_t begin, int64_t end, void* erased) {
    const auto& [function, argument] = *static_cast<decltype(call)*>(erased);
    for (int64_t share = begin; share < end; ++share) function(argument, share);
  };
  TORCH_CHECK(torch_parallel_for(0, shares, 1, range, &call) == AOTI_TORCH_SUCCESS,
              "an embmods kernel failed on one of torch's threads");
}

void fail_on_changed_data() {
  C10_THROW_ERROR(ValueError, "an input was changed by another thread during the call");
}

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  m.def("kernel_paths() -> (str, str)", kernel_paths);
}

}  // namespace embmods
