// Runs a CalibratePlan on the CPU.
#include "calibrate/cpu/chunks.h"

namespace embmods {
namespace {

// An example takes about as long as copying this many bytes.
constexpr int64_t kExampleCost = 48;

void write(void* to, Dtype dtype, int64_t first, int64_t count, const double* __restrict values) {
  with_float(dtype, [&](auto type) {
    auto* out = static_cast<decltype(type)*>(to) + first;
    for (int64_t i = 0; i < count; ++i) out[i] = convert<decltype(type)>(values[i]);
  });
}

// In double, so that rounding the result never reverses the order of two logits.
template <class T, bool with_derivative>
void apply_curve(const Curve curve, const Chunk<T>& chunk, double* __restrict result,
                 double* __restrict derivative) {
  for (int64_t i = 0; i < chunk.count; ++i) {
    const CurvePoint point = on_curve(curve, chunk.segment[i], chunk.z[i]);
    result[i] = point.logit;
    if constexpr (with_derivative) derivative[i] = point.slope;
  }
  for (int64_t i = 0; i < chunk.count; ++i) {
    result[i] = sigmoid<T>(result[i]);
    if constexpr (with_derivative) derivative[i] *= result[i] * (1 - result[i]);
  }
}

template <class T, bool with_derivative>
void apply_counts(const Counts counts, const Chunk<T>& chunk, double* __restrict result,
                  double* __restrict derivative) {
  double examples[kChunk], positives[kChunk];
  for (int64_t i = 0; i < chunk.count; ++i) {
    const bool is_number = chunk.z[i] == chunk.z[i];
    examples[i] = is_number ? counts.examples[chunk.bin_id[i]] : 0;
    positives[i] = is_number ? counts.positives[chunk.bin_id[i]] : 0;
  }
  for (int64_t i = 0; i < chunk.count; ++i) {
    const double p = chunk.p[i];
    const Blend blended = blend(counts, examples[i], positives[i], p);
    result[i] = blended.probability;
    if constexpr (with_derivative) derivative[i] = blended.share_of_p * p * (1 - p);
  }
}

template <class T, bool with_derivative>
void calibrate_chunk(const CalibratePlan& plan, Chunk<T>& chunk) {
  alignas(kCacheLine) double result[kChunk], derivative[kChunk];
  if (plan.curve.corrections) {
    apply_curve<T, with_derivative>(plan.curve, chunk, result, derivative);
  } else {
    if (plan.probabilities || plan.bins.rule != Bins::Rule::even_in_logit)
      chunk.find_probabilities();
    chunk.find_bin_ids(plan.bins);
    if (plan.probabilities)
      apply_counts<T, with_derivative>(plan.counts, chunk, result, derivative);
  }
  if (plan.probabilities) write(plan.probabilities, plan.dtype, chunk.first, chunk.count, result);
  if (with_derivative) write(plan.derivatives, plan.dtype, chunk.first, chunk.count, derivative);
  if (plan.bin_ids) {
    int64_t* __restrict out = plan.bin_ids + chunk.first;
    for (int64_t i = 0, count = chunk.count; i < count; ++i) {
      out[i] = int64_t{chunk.bin_id[i]} | -int64_t{chunk.z[i] != chunk.z[i]};
    }
  }
}

template <class T>
void calibrate_range(const CalibratePlan& plan, int64_t begin, int64_t end, int64_t first_value) {
  for_chunks<T>(plan.examples, begin, end, first_value, [&](Chunk<T>& chunk) {
    if (plan.derivatives) return calibrate_chunk<T, true>(plan, chunk);
    calibrate_chunk<T, false>(plan, chunk);
  });
}

}  // namespace

template <>
bool run<kTarget>(const CalibratePlan& plan, Services&) {
  const Examples& examples = plan.examples;
  if (!valid_boundaries(plan.bins)) return false;
  const int64_t shares = threads_for(examples.count * kExampleCost);
  const auto start = [&](int64_t share) { return share_start(examples.count, share, shares); };
  std::vector<int64_t> first_values;
  if (examples.segment_lengths.data) {
    first_values.resize(shares + 1);
    const auto count = [&](int64_t share) {
      first_values[share + 1] = count_values(examples, start(share), start(share + 1));
      return first_values[share + 1] >= 0;
    };
    if (!all_shares(shares, count)) return false;
    for (int64_t share = 0; share < shares; ++share) first_values[share + 1] += first_values[share];
    if (!examples.valid_total(first_values[shares])) return false;
  }
  const auto range =
      examples.logits.dtype == Dtype::float64 ? calibrate_range<double> : calibrate_range<float>;
  return all_shares(shares, [&](int64_t share) {
    range(plan, start(share), start(share + 1), first_values.empty() ? 0 : first_values[share]);
    return true;
  });
}

}  // namespace embmods
