#include "copy/routes.h"

#include "copy/row_program.h"
#include "runtime/launch.h"
#include "runtime/output.h"
#include "runtime/plan_cache.h"

namespace embmods {
namespace {

// About how much memory they hold.
int64_t footprint(const PreparedRoutes& routes) {
  int64_t bytes = 512 + sizeof(SymInt) * routes.routing.routes.capacity() +
                  routes.routing.outputs.capacity_in_bytes();
  if (!routes.program) return bytes;
  const auto bytes_of = [](const auto& list) { return list.capacity() * sizeof(list[0]); };
  return bytes + bytes_of(routes.program->passes) + bytes_of(routes.program->numbers) +
         bytes_of(routes.program->shuffles);
}

}  // namespace

Routes::Routes(TensorList inputs, Settings&& settings, c10::function_ref<Routing()> route)
    : inputs_(inputs) {
  const bool are_matrices = read_matrices(settings);
  if (are_matrices) {
    prepared = std::static_pointer_cast<const PreparedRoutes>(plan_cache::find(settings.numbers));
    if (prepared && prepared->program) return;
  }
  auto fresh = std::make_shared<PreparedRoutes>(PreparedRoutes{route(), {}});
  // Routes that turn out to have no program are remembered too, so as not to try again.
  if (are_matrices && !prepared && fresh->routing.keeps_rows) {
    static std::atomic<int64_t> count;
    fresh->number = ++count;
    fresh->program = program_rows(inputs, fresh->routing);
    plan_cache::keep(settings.numbers, fresh, footprint(*fresh));
  }
  prepared = std::move(fresh);
}

// Succeeds for plain matrices with dense rows and one batch size, and adds the rest of what
// checks and routes can see of them to the settings.
bool Routes::read_matrices(Settings& settings) {
  if (inputs_.empty() || target_for(at::kCPU) == Target::cuda) return false;
  alignas(kLargestCopy) static char zeros[kLargestCopy] = {};
  matrices_.push_back({zeros, 0, 0});
  for (int64_t i = 0, rows = 0; i < length(inputs_); ++i) {
    if (repeats_previous(inputs_, i)) continue;
    const Tensor& input = inputs_[i];
    if (!is_plain_on_cpu(input) || input.dim() != 2) return false;
    const IntArrayRef sizes = input.sizes();
    if (i == 0) rows = sizes[0];
    if (rows == 0 || sizes[0] != rows || sizes[1] >= int64_t{1} << 32) return false;
    const Window window = Window::reading(input);
    if (window.strides[1] != 1 && sizes[1] > 1) return false;
    matrices_.push_back({window.data, window.byte_stride(0), sizes[1]});
    settings.numbers.push_back(i);
    settings.numbers.push_back(sizes[1] << 8 | static_cast<uint8_t>(window.dtype));
  }
  settings.numbers.push_back(length(inputs_));
  return true;
}

Tensors Routes::run_program() {
  const int64_t rows = inputs_[0].sizes()[0];
  Tensors outputs;
  outputs.reserve(prepared->routing.outputs.size());
  for (const Routing::Output& output : prepared->routing.outputs) {
    const int64_t width = output.shape[1].as_int_unchecked();
    const Window window =
        Window::writing(outputs.emplace_back(new_output({rows, width}, output.dtype, at::kCPU)));
    matrices_.push_back({window.data, width * window.element_size, width});
  }
  TORCH_CHECK(launch_on_cpu(RowPlan{*prepared->program, rows, matrices_.data()}));
  return outputs;
}

// The general plan takes longer to make, but can write past the cache, which pays for large outputs
// of wide features. It also visits only a few matrices at a time, where many long ones are more
// than the processor's prefetcher and page tables keep up with.
bool Routes::suits_program() const {
  if (!prepared->program) return false;
  const RowProgram& program = *prepared->program;
  const int64_t bytes = inputs_[0].sizes()[0] * program.row_bytes;
  const int64_t matrices = length(matrices_) + length(prepared->routing.outputs);
  if (bytes >= kStreamedBytes && program.row_bytes >= 32 * program.num_pieces) return false;
  return matrices <= 24 || bytes <= matrices * 4096;
}

Tensors Routes::run(Tensors (*general)(TensorList, const Routing&)) {
  if (suits_program()) return run_program();
  if (!prepared->program) return general(inputs_, prepared->routing);
  return general(inputs_, prepared->routing.with_batch(inputs_[0].sizes()[0]));
}

}  // namespace embmods
