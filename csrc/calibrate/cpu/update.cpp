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

void add_pair(double* sums, const double* pair) {
  using Pair = Vector<double, 2>;
  char* const to = reinterpret_cast<char*>(sums);
  store(to, load<Pair>(to) + load<Pair>(reinterpret_cast<const char*>(pair)));
}

// Where there are few segments, sums each one's pairs here once, and not again for each tally.
// Returns how many pairs are left, and lists their segments.
int64_t sum_by_segment(const Examples& examples, double (*pairs)[2], const int32_t* segment_of,
                       int64_t count, int32_t* segments) {
  const int64_t num_segments = examples.num_segments + 1;
  if (!examples.has_segments) {
    // By halves: adding to the same two sums in memory would be the slowest step.
    for (; count > 1; count -= count / 2) {
      double* __restrict low = pairs[0];
      const double* __restrict high = pairs[count - count / 2];
      for (int64_t i = 0; i < count / 2 * 2; ++i) low[i] += high[i];
    }
  }
  if (2 * num_segments > count) {
    memcpy(segments, segment_of, count * sizeof(int32_t));
    return count;
  }
  double sums[kChunk / 2][2];
  memset(sums, 0, num_segments * sizeof sums[0]);
  for (int64_t i = 0; i < count; ++i) add_pair(sums[segment_of[i]], pairs[i]);
  memcpy(pairs, sums, num_segments * sizeof sums[0]);
  for (int32_t s = 0; s < num_segments; ++s) segments[s] = s;
  return num_segments;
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
  int32_t segments[kChunk];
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
  const int64_t num_squares =
      sum_by_segment(plan.examples, squares, chunk.segment, count, segments);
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
    for (int64_t i = 0; i < num_squares; ++i)
      add_pair(tally.squared_weights + 2 * segments[i], squares[i]);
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
