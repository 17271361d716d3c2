// Runs a CalibratePlan on the CPU.
#include "calibrate/cpu/chunks.h"

namespace embmods {
namespace {

// An example takes about as long as copying this many bytes.
constexpr int64_t kExampleCost = 32;

// Writes result_of(i) for each example of a chunk.
template <class T, class ResultOf>
void write_results(const CalibratePlan& plan, const Chunk<T>& chunk, ResultOf result_of) {
  const auto write = [&, count = chunk.count](void* results, auto value_at) {
    alignas(kCacheLine) T buffer[kChunk];
    const bool converts = size_of(plan.dtype) != sizeof(T);
    T* __restrict out = converts ? buffer : static_cast<T*>(results) + chunk.first;
    for (int64_t i = 0; i < count; ++i) out[i] = value_at(i);
    if (converts) write_floats(results, plan.dtype, chunk.first, count, buffer);
  };
  write(plan.probabilities, [&](int64_t i) { return result_of(i).probability; });
  if (plan.derivatives) write(plan.derivatives, [&](int64_t i) { return result_of(i).derivative; });
}

// to[i] = what stands at table[at[i]]. Lookups get loops of their own, so that the maths around
// them vectorises. They themselves are faster left as they are.
template <class To, class T>
void look_up(To* __restrict to, const T* table, const int32_t* at, int64_t count) {
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) {
    int64_t position = at[i];
    asm("" : "+r"(position));
    memcpy(to + i, table + position, sizeof(To));
  }
}

template <class T>
void apply_curve(const CalibratePlan& plan, Chunk<T>& chunk) {
  const CurveMaths curve(plan.curve);
  alignas(kCacheLine) double starts[kChunk], offsets[kChunk];
  alignas(kCacheLine) CurvePiece pieces[kChunk];
  for (int64_t i = 0; i < chunk.count; ++i) {
    const CurvePlace place = curve.place(chunk.segment[i], chunk.z[i]);
    chunk.bin_id[i] = place.knot;
    starts[i] = place.start;
    offsets[i] = place.offset;
  }
  look_up(pieces, plan.curve.corrections, chunk.bin_id, chunk.count);
  const auto piece = [&](int64_t i) { return CurvePiece{pieces[i].before, pieces[i].after}; };
  chunk.find_probabilities(
      [&](int64_t i) { return curve.corrected(piece(i), starts[i], offsets[i]); });
  write_results(plan, chunk, [&](int64_t i) {
    return Calibration<T>{
        chunk.p[i], derivative_at(static_cast<T>(curve.slope(piece(i), offsets[i])), chunk.p[i])};
  });
}

template <class T>
void find_terms(T* __restrict terms, const Counts counts, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i)
    terms[i] = bin_term<T>(counts, counts.examples[i], counts.positives[i]);
}

// `all_terms` may be null. A NaN logit looks up the first bin of its segment, and stays NaN
// whatever that holds.
template <class T>
void apply_counts(const CalibratePlan& plan, const Chunk<T>& chunk, const T* all_terms) {
  const Counts counts = plan.counts;
  alignas(kCacheLine) T terms[kChunk];
  if (all_terms) {
    look_up(terms, all_terms, chunk.bin_id, chunk.count);
  } else {
    alignas(kCacheLine) double examples[kChunk], positives[kChunk];
    look_up(examples, counts.examples, chunk.bin_id, chunk.count);
    look_up(positives, counts.positives, chunk.bin_id, chunk.count);
    find_terms(terms, {examples, positives, counts.in_use_after, counts.weight}, 0, chunk.count);
  }
  write_results(plan, chunk, [&](int64_t i) { return blend(counts, terms[i], chunk.p[i]); });
}

template <class T>
void calibrate_chunk(const CalibratePlan& plan, Chunk<T>& chunk, const T* all_terms) {
  if (plan.curve.corrections) return apply_curve(plan, chunk);
  if (plan.probabilities || plan.bins.rule != Bins::Rule::even_in_logit) chunk.find_probabilities();
  chunk.find_bin_ids(plan.bins);
  if (plan.probabilities) apply_counts(plan, chunk, all_terms);
  if (plan.bin_ids) {
    int64_t* __restrict out = plan.bin_ids + chunk.first;
    for (int64_t i = 0, count = chunk.count; i < count; ++i) {
      out[i] = int64_t{chunk.bin_id[i]} | -int64_t{chunk.z[i] != chunk.z[i]};
    }
  }
}

// Share s takes its segment values from first_values[s] on.
template <class T>
bool calibrate(const CalibratePlan& plan, Services& services, int64_t shares,
               const std::vector<int64_t>& first_values) {
  const Examples& examples = plan.examples;
  // With more examples than half the bins, working out each bin's term once pays.
  const int64_t num_bins =
      int64_t{plan.bins.count} * (examples.has_segments ? examples.num_segments + 1 : 1);
  T* all_terms = nullptr;
  if (plan.counts.examples && examples.count > num_bins / 2) {
    all_terms = services.scratch<T>(num_bins);
    const int64_t parts = threads_for(num_bins * 2 * sizeof(double));
    all_shares(parts, [&](int64_t part) {
      find_terms(all_terms, plan.counts, share_start(num_bins, part, parts),
                 share_start(num_bins, part + 1, parts));
      return true;
    });
  }
  return all_shares(shares, [&](int64_t share) {
    const int64_t begin = share_start(examples.count, share, shares);
    for_chunks<T>(examples, begin, share_start(examples.count, share + 1, shares),
                  first_values.empty() ? begin : first_values[share],
                  [&](Chunk<T>& chunk) { calibrate_chunk(plan, chunk, all_terms); });
    return true;
  });
}

}  // namespace

template <>
bool run<kTarget>(const CalibratePlan& plan, Services& services) {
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
  const bool in_double = examples.logits.dtype == Dtype::float64;
  return (in_double ? calibrate<double> : calibrate<float>)(plan, services, shares, first_values);
}

}  // namespace embmods
