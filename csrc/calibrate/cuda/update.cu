// Runs an UpdatePlan on CUDA. It counts with float64 atomics: whole counts are exact, and other
// sums may differ in their last bits from run to run.
#include "calibrate/cuda/examples.h"

namespace embmods {
namespace {

constexpr int64_t kMaxExamplesPerThread = 32;

struct Check {
  ExampleReader reader;
  Observations seen;

  EMBMODS_DEVICE void operator()(int64_t i) const {
    reader.check(i);
    if (i >= reader.examples.count) return;
    assert(valid_label(seen.labels[i]) && "embmods: a label is not within [0, 1]");
    assert((!seen.weights.data || valid_weight(seen.weights[i])) &&
           "embmods: a weight is negative or not finite");
  }
};

struct Decay {
  Tally tally;
  int64_t table_size;
  int64_t num_squares;
  double decay;

  EMBMODS_DEVICE void operator()(int64_t i) const {
    if (i < num_squares) tally.squared_weights[i] *= decay * decay;
    if (i >= table_size) return;
    tally.examples[i] *= decay;
    tally.positives[i] *= decay;
    tally.logit_sums[i] *= decay;
  }
};

EMBMODS_DEVICE void add_to(double& sum, double value) {
  if (value != 0) atomicAdd(&sum, value);
}

struct Count {
  ExampleReader reader;
  Observations seen;
  Tally tally;
  int64_t threads;

  EMBMODS_DEVICE void operator()(int64_t thread) const {
    // All examples of a segment share two sums, so a thread collects its own first.
    int32_t collecting = 0;
    double of_positives = 0, of_negatives = 0;
    const auto hand_in = [&] {
      add_to(tally.squared_weights[2 * collecting], of_positives);
      add_to(tally.squared_weights[2 * collecting + 1], of_negatives);
      of_positives = of_negatives = 0;
    };
    for (int64_t i = thread; i < reader.examples.count; i += threads) {
      const double z = reader.logit(i);
      if (z != z) {
        atomicAdd(reinterpret_cast<unsigned long long*>(tally.num_skipped), 1ULL);
        continue;
      }
      const int32_t segment = reader.segment(i);
      const bool needs_p = reader.bins.rule != Bins::Rule::even_in_logit;
      const int32_t bin_id = reader.bin_id(segment, z, needs_p ? reader.probability(z) : 0);
      const Contribution adds = contribution(
          z, seen.labels[i], seen.weights.data ? seen.weights[i] : 1, seen.negative_weight);
      add_to(tally.examples[bin_id], adds.example);
      add_to(tally.positives[bin_id], adds.positive);
      add_to(tally.logit_sums[bin_id], adds.logit_sum);
      if (segment != collecting) hand_in();
      collecting = segment;
      of_positives += adds.squared_positive;
      of_negatives += adds.squared_negative;
    }
    hand_in();
  }
};

}  // namespace

template <>
bool run<Target::cuda>(const UpdatePlan& plan, Services& services) {
  const ExampleReader reader(plan.examples, plan.bins, services);
  launch_threads(services, Check{reader, plan.observations}, reader.threads_to_check());
  const int64_t count = plan.examples.count, segments = plan.examples.num_segments + 1;
  const int64_t threads =
      divide_up(count, clamped<int64_t>(4 * count / kThreadsToFill, 1, kMaxExamplesPerThread));
  for (const Tally& tally : plan.tallies) {
    const Decay decay{tally, segments * plan.bins.count, 2 * segments, plan.decay};
    if (plan.decay != 1) {
      launch_threads(services, decay, greater(decay.table_size, decay.num_squares));
    }
    launch_threads(services, Count{reader, plan.observations, tally, threads}, threads);
  }
  return true;
}

}  // namespace embmods
