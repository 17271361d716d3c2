// Reads one example at a time, for the CUDA kernels.
#pragma once

#include "calibrate/maths.h"
#include "common/cuda.h"

namespace embmods {
namespace {

struct ListLengths {
  Examples examples;
  int64_t* lengths;

  EMBMODS_DEVICE void operator()(int64_t i) const {
    lengths[i] = examples.segment_lengths[i];
    assert(examples.valid_length(lengths[i]) && "embmods: a segment length is out of range");
  }
};

struct ExampleReader {
  Examples examples;
  Bins bins;
  int64_t* value_ends = nullptr;  // Where the segment values of each example end.

  ExampleReader(const Examples& examples, const Bins& bins, Services& services)
      : examples(examples), bins(bins) {
    if (!examples.segment_lengths.data) return;
    value_ends = services.scratch<int64_t>(examples.count);
    launch_threads(services, ListLengths{examples, value_ends}, examples.count);
    services.running_sums(value_ends, examples.count);
  }

  EMBMODS_SHARED int64_t num_boundaries() const {
    return bins.rule == Bins::Rule::boundaries ? bins.count - 1 : 0;
  }

  int64_t threads_to_check() const { return greater(examples.count, num_boundaries()); }

  EMBMODS_DEVICE void check(int64_t thread) const {
    assert((thread >= num_boundaries() || bins.valid_boundary(thread)) &&
           "embmods: bin_boundaries fall");
    assert(
        (thread + 1 != examples.count || !value_ends || examples.valid_total(value_ends[thread])) &&
        "embmods: segment_lengths does not sum to the length of segment_value");
  }

  EMBMODS_DEVICE double logit(int64_t i) const {
    const double z = examples.logits[i] + examples.shift;
    if (!examples.round_to_logits) return z;
    return with_float(examples.logits.dtype,
                      [&](auto type) { return rounded_as<decltype(type)>(z); });
  }

  EMBMODS_DEVICE int32_t segment(int64_t i) const {
    if (!examples.has_segments) return 0;
    if (value_ends && examples.segment_lengths[i] != 1) return 0;
    const int64_t at = value_ends ? value_ends[i] - 1 : i;
    // Another thread reports lengths that pass the end.
    return in_range(at, examples.num_values) ? examples.segment_of(examples.segment_value[at]) : 0;
  }

  // In float unless the logits are float64, as on the CPU.
  EMBMODS_DEVICE double probability(double z) const {
    if (examples.logits.dtype == Dtype::float64) return sigmoid<double>(z);
    return sigmoid<float>(static_cast<float>(z));
  }

  EMBMODS_DEVICE int32_t bin_id(int32_t in_segment, double z, double p) const {
    int32_t bin;
    find_bins<1>(bins, 1, &z, &p, &bin);
    return in_segment * bins.count + bin;
  }
};

}  // namespace
}  // namespace embmods
