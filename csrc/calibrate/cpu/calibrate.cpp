// Runs a CalibratePlan on the CPU.
#include "calibrate/cpu/chunks.h"

namespace embmods {
namespace {

// An example takes about as long as copying this many bytes.
constexpr int64_t kExampleCost = 48;

// Writes result_of(i) for each example of a chunk.
template <class T, class ResultOf>
void write_results(const CalibratePlan& plan, const Chunk<T>& chunk, ResultOf result_of) {
  const int64_t count = chunk.count;
  if (plan.dtype == (sizeof(T) == 4 ? Dtype::float32 : Dtype::float64) && !plan.derivatives) {
    T* __restrict out = static_cast<T*>(plan.probabilities) + chunk.first;
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<T>(result_of(i).probability);
    return;
  }
  alignas(kCacheLine) T probabilities[kChunk], derivatives[kChunk];
  for (int64_t i = 0; i < count; ++i) {
    const Calibration result = result_of(i);
    probabilities[i] = static_cast<T>(result.probability);
    derivatives[i] = static_cast<T>(result.derivative);
  }
  write_floats(plan.probabilities, plan.dtype, chunk.first, count, probabilities);
  if (plan.derivatives) write_floats(plan.derivatives, plan.dtype, chunk.first, count, derivatives);
}

// Table lookups get loops of their own, so that the maths around them vectorises.
template <class T>
void apply_curve(const CalibratePlan& plan, const Chunk<T>& chunk) {
  const Curve curve = plan.curve;
  alignas(kCacheLine) double offsets[kChunk], odds[kChunk];
  alignas(kCacheLine) CurvePiece pieces[kChunk];
  alignas(kCacheLine) int32_t knots[kChunk];
  for (int64_t i = 0; i < chunk.count; ++i) {
    const CurvePlace place = place_on(curve, chunk.segment[i], chunk.z[i]);
    knots[i] = place.knot;
    offsets[i] = place.offset;
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < chunk.count; ++i) {
    memcpy(&pieces[i], curve.corrections + knots[i], sizeof pieces[i]);
  }
  for (int64_t i = 0; i < chunk.count; ++i) {
    odds[i] = exponent_for(pieces[i].corrected(chunk.z[i], offsets[i]));
  }
  for (int64_t i = 0; i < chunk.count; ++i) odds[i] = odds_against<T>(odds[i]);
  write_results(plan, chunk, [&](int64_t i) {
    return pieces[i].result(curve, offsets[i], probability_at(static_cast<T>(odds[i])));
  });
}

// A NaN logit looks up the first bin of its segment, and stays NaN whatever that holds.
template <class T>
void apply_counts(const CalibratePlan& plan, const Chunk<T>& chunk) {
  const Counts counts = plan.counts;
  alignas(kCacheLine) double examples[kChunk], positives[kChunk];
  for (int64_t i = 0; i < chunk.count; ++i) {
    examples[i] = counts.examples[chunk.bin_id[i]];
    positives[i] = counts.positives[chunk.bin_id[i]];
  }
  write_results(plan, chunk,
                [&](int64_t i) { return blend(counts, examples[i], positives[i], chunk.p[i]); });
}

template <class T>
void calibrate_chunk(const CalibratePlan& plan, Chunk<T>& chunk) {
  if (plan.curve.corrections) return apply_curve(plan, chunk);
  if (plan.probabilities || plan.bins.rule != Bins::Rule::even_in_logit) chunk.find_probabilities();
  chunk.find_bin_ids(plan.bins);
  if (plan.probabilities) apply_counts(plan, chunk);
  if (plan.bin_ids) {
    int64_t* __restrict out = plan.bin_ids + chunk.first;
    for (int64_t i = 0, count = chunk.count; i < count; ++i) {
      out[i] = int64_t{chunk.bin_id[i]} | -int64_t{chunk.z[i] != chunk.z[i]};
    }
  }
}

template <class T>
void calibrate_range(const CalibratePlan& plan, int64_t begin, int64_t end, int64_t first_value) {
  for_chunks<T>(plan.examples, begin, end, first_value,
                [&](Chunk<T>& chunk) { calibrate_chunk(plan, chunk); });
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
    range(plan, start(share), start(share + 1),
          first_values.empty() ? start(share) : first_values[share]);
    return true;
  });
}

}  // namespace embmods
