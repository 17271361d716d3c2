// Runs an UpdatePlan on the CPU: checks everything first, then counts in order on one thread.
#include "calibrate/cpu/chunks.h"

namespace embmods {
namespace {

template <class Valid>
bool all_valid(const Floats& floats, int64_t count, Valid valid) {
  int64_t bad = 0;
  double values[kChunk];
  for (int64_t first = 0; first < count; first += kChunk) {
    const int64_t size = lesser(kChunk, count - first);
    read_floats(floats, first, size, values);
    for (int64_t i = 0; i < size; ++i) bad |= !valid(values[i]);
  }
  return !bad;
}

bool valid_data(const UpdatePlan& plan) {
  const Examples& examples = plan.examples;
  const Observations& seen = plan.observations;
  if (examples.segment_lengths.data) {
    const int64_t total = count_values(examples, 0, examples.count);
    if (total < 0 || !examples.valid_total(total)) return false;
  }
  return valid_boundaries(plan.bins) &&
         all_valid(seen.labels, examples.count, [](double y) { return valid_label(y); }) &&
         (!seen.weights.data ||
          all_valid(seen.weights, examples.count, [](double w) { return valid_weight(w); }));
}

void scale(double* values, int64_t count, double factor) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

template <class T>
void count_chunk(const UpdatePlan& plan, Chunk<T>& chunk) {
  const Observations& seen = plan.observations;
  const int64_t count = chunk.count;
  if (plan.bins.rule != Bins::Rule::even_in_logit) chunk.find_probabilities();
  chunk.find_bin_ids(plan.bins);
  double labels[kChunk], weights[kChunk];
  read_floats(seen.labels, chunk.first, count, labels);
  if (seen.weights.data) {
    read_floats(seen.weights, chunk.first, count, weights);
  } else {
    for (int64_t i = 0; i < count; ++i) weights[i] = 1;
  }
  double example[kChunk], positive[kChunk], logit_sum[kChunk], squares[kChunk][2];
  int64_t skipped = 0;
  for (int64_t i = 0; i < count; ++i) {
    // A skipped example adds zeros.
    const bool skip = chunk.z[i] != chunk.z[i];
    skipped += skip;
    const double z = chunk.z[i], weight = weights[i];
    const Contribution adds =
        contribution(skip ? 0.0 : z, labels[i], skip ? 0.0 : weight, seen.negative_weight);
    example[i] = adds.example;
    positive[i] = adds.positive;
    logit_sum[i] = adds.logit_sum;
    squares[i][0] = adds.squared_positive;
    squares[i][1] = adds.squared_negative;
  }
  // With one segment, adding to the same two sums in memory would be the slowest step.
  int64_t num_squares = count;
  if (!plan.examples.has_segments) {
    for (; num_squares > 1; num_squares -= num_squares / 2) {
      const int64_t half = num_squares / 2;
      double* __restrict low = squares[0];
      const double* __restrict high = squares[num_squares - half];
      for (int64_t i = 0; i < 2 * half; ++i) low[i] += high[i];
    }
  }
  // A few segments are summed here once, and not again for each tally.
  using Pair = Vector<double, 2>;
  const auto add_squares = [&](void* sums, int64_t segment, const void* pair) {
    char* sum = static_cast<char*>(sums) + segment * sizeof(Pair);
    store(sum, load<Pair>(sum) + load<Pair>(static_cast<const char*>(pair)));
  };
  const int64_t segments = plan.examples.num_segments + 1;
  const bool by_segment = 2 * segments <= num_squares;
  Pair of_segment[kChunk / 2];
  if (by_segment) {
    memset(of_segment, 0, segments * sizeof(Pair));
    for (int64_t i = 0; i < num_squares; ++i) add_squares(of_segment, chunk.segment[i], squares[i]);
  }
  // Most examples are negatives, which need not touch the table of positives.
  int32_t with_positive[kChunk];
  int64_t num_positive = 0;
  for (int64_t i = 0; i < count; ++i) {
    with_positive[num_positive] = i;
    num_positive += bits_as<int64_t>(positive[i]) != 0;
  }
  for (const Tally tally : plan.tallies) {
    *tally.num_skipped += skipped;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      tally.examples[chunk.bin_id[i]] += example[i];
      tally.logit_sums[chunk.bin_id[i]] += logit_sum[i];
    }
    for (int64_t n = 0; n < num_positive; ++n) {
      tally.positives[chunk.bin_id[with_positive[n]]] += positive[with_positive[n]];
    }
    if (by_segment) {
      for (int64_t s = 0; s < segments; ++s) add_squares(tally.squared_weights, s, &of_segment[s]);
    } else {
      for (int64_t i = 0; i < num_squares; ++i) {
        add_squares(tally.squared_weights, chunk.segment[i], squares[i]);
      }
    }
  }
}

template <class T>
void count_all(const UpdatePlan& plan) {
  for_chunks<T>(plan.examples, 0, plan.examples.count, 0,
                [&](Chunk<T>& chunk) { count_chunk(plan, chunk); });
}

}  // namespace

template <>
bool run<kTarget>(const UpdatePlan& plan, Services&) {
  if (!valid_data(plan)) return false;
  if (plan.decay != 1) {
    const int64_t segments = plan.examples.num_segments + 1;
    for (const Tally& tally : plan.tallies) {
      for (double* table : {tally.examples, tally.positives, tally.logit_sums}) {
        scale(table, segments * plan.bins.count, plan.decay);
      }
      scale(tally.squared_weights, 2 * segments, plan.decay * plan.decay);
    }
  }
  (plan.examples.logits.dtype == Dtype::float64 ? count_all<double> : count_all<float>)(plan);
  return true;
}

}  // namespace embmods
