// Counting examples into the tables.
#include "calibrate/update.h"

#include <pthread.h>

#include "calibrate/batch.h"
#include "calibrate/maths.h"
#include "runtime/launch.h"
#include "runtime/operator.h"

namespace embmods {
namespace {

constexpr int64_t kTensorsInTally = 5;

// Updates from two threads would otherwise lose counts.
std::mutex update_mutex;
[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { update_mutex.lock(); }, [] { update_mutex.unlock(); }, [] { update_mutex.unlock(); });

// They differ while an update writes, so that readers need the lock only then.
std::atomic<uint64_t> updates_started, updates_finished;

void check_tallies(Batch& batch, TensorList tallies, int64_t num_segments) {
  TORCH_CHECK_VALUE(!tallies.empty() && tallies.size() % kTensorsInTally == 0, "tallies has ",
                    tallies.size(), " entries, expected one or more groups of five");
  for (int64_t i = 0; i < length(tallies); ++i) {
    const Tensor& tensor = tallies[i];
    const Name name("tallies", i);
    if (i % kTensorsInTally < 3) {
      batch.check_table(tensor, name);
    } else if (i % kTensorsInTally == 3) {
      batch.check_float64(tensor, name);
      TORCH_CHECK_VALUE(same_size(tensor.sym_numel(), 2 * (num_segments + 1)), name, " has ",
                        tensor.sym_numel(), " entries, expected two for each segment");
    } else {
      batch.arguments.check(tensor, name);
      TORCH_CHECK_TYPE(tensor.scalar_type() == at::kLong && same_size(tensor.sym_numel(), 1), name,
                       " is not one int64, expected the count of skipped examples");
    }
    TORCH_CHECK_VALUE(tensor.is_contiguous(), name, " is strided, expected a contiguous tensor");
  }
}

void check_observed(Batch& batch, const Tensor& tensor, Name name) {
  batch.arguments.check(tensor, name);
  TORCH_CHECK_TYPE(!tensor.is_complex(), name, " is ", spelled(tensor.scalar_type()),
                   ", expected a bool, integer or floating dtype");
  batch.check_one_for_each_logit(tensor, name);
}

[[noreturn]] void explain_fault(const Batch& batch, const Observations& seen) {
  batch.explain_fault();
  for (int64_t i = 0; i < batch.examples.count; ++i) {
    TORCH_CHECK_VALUE(valid_label(seen.labels[i]), Name("labels", i), " is ", seen.labels[i],
                      ", expected a value within [0, 1]");
    TORCH_CHECK_VALUE(!seen.weights.data || valid_weight(seen.weights[i]), Name("weights", i),
                      " is ", seen.weights[i], ", expected a finite value that is not negative");
  }
  fail_on_changed_data();
}

void update(const Tensor& logits, const Tensor& labels, const OptionalTensor& weights,
            const OptionalTensor& segment_value, const OptionalTensor& segment_lengths,
            TensorList tallies, const OptionalTensor& bin_boundaries, int64_t num_bins,
            int64_t num_segments, double positive_weight, bool even_in_logit,
            double negative_weight, double decay) {
  at::AutoDispatchBelowADInplaceOrView no_graph;
  Batch batch(logits, segment_value, segment_lengths,
              {bin_boundaries, num_bins, num_segments, positive_weight, even_in_logit}, false);
  check_observed(batch, labels, "labels");
  if (weights) check_observed(batch, *weights, "weights");
  check_tallies(batch, tallies, num_segments);
  TORCH_CHECK_VALUE(valid_weight(negative_weight), "negative_weight is ", negative_weight,
                    ", expected a finite value that is not negative");
  TORCH_CHECK_VALUE(decay >= 0 && decay <= 1, "decay is ", decay, ", expected 0 to 1");
  const at::Device device = batch.arguments.device();
  if (device.is_meta()) return;

  const auto floating = [&](const Tensor& tensor) {
    return batch.flat(is_float(tensor.scalar_type()) ? tensor : tensor.to(at::kDouble));
  };
  const Tensor float_labels = floating(labels),
               float_weights = weights ? floating(*weights) : Tensor();
  const Observations seen{as_floats(float_labels), weights ? as_floats(float_weights) : Floats(),
                          negative_weight};
  UpdatePlan plan{batch.examples, batch.bins, seen, decay, {}};
  for (auto t = tallies.begin(); t != tallies.end(); t += kTensorsInTally) {
    plan.tallies.push_back({t[0].mutable_data_ptr<double>(), t[1].mutable_data_ptr<double>(),
                            t[2].mutable_data_ptr<double>(), t[3].mutable_data_ptr<double>(),
                            t[4].mutable_data_ptr<int64_t>()});
  }
  std::lock_guard lock(update_mutex);
  ++updates_started;
  const bool ok = launch(plan, device);
  updates_finished = updates_started.load();
  if (!ok) explain_fault(batch, seen);
  for (const Tensor& tensor : tallies) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace

bool read_between_updates(c10::function_ref<bool()> read) {
  if (const uint64_t finished = updates_finished; updates_started == finished) {
    const bool ok = read();
    std::atomic_thread_fence(std::memory_order_acquire);
    if (updates_started == finished) return ok;
  }
  std::lock_guard lock(update_mutex);
  return read();
}

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  define(m,
         "calibration_update(Tensor logits, Tensor labels, Tensor? weights, Tensor? segment_value, "
         "Tensor? segment_lengths, Tensor(a!)[] tallies, Tensor? bin_boundaries, int num_bins, "
         "int num_segments, float positive_weight, bool even_in_logit, float negative_weight, "
         "float decay) -> ()",
         update, torch::CppFunction::makeFallthrough());
}

}  // namespace embmods
