// The plans for calibrating and counting examples, which the CPU and CUDA kernels share.
#pragma once

#include <vector>

#include "common/element.h"

namespace embmods {

// Curves, and bins that are even in the logit, span this range, as in calibration/tally.py. It
// reaches further down, where an overconfident model of rare events puts its logits.
constexpr double kMinLogit = -32, kMaxLogit = 16, kLogitSpan = kMaxLogit - kMinLogit;
// Sums of logits reach further, so that the fit sees how far out the end bins' examples lie.
constexpr double kSummedLogitLimit = 64;

struct Examples {
  Floats logits;
  int64_t count;
  double shift;          // log(positive_weight)
  bool round_to_logits;  // Round logit + shift to the logits' dtype, as FBGEMM does.
  bool has_segments;
  Ints segment_value;
  Ints segment_lengths;  // Absent where each example has one value.
  int64_t num_values;
  bool allow_surplus_values;
  int32_t num_segments;

  EMBMODS_SHARED int32_t segment_of(int64_t value) const {
    return in_range(value, num_segments) ? static_cast<int32_t>(value) + 1 : 0;
  }
  EMBMODS_SHARED bool valid_length(int64_t length) const {
    return in_range(length, num_values + 1);
  }
  EMBMODS_SHARED bool valid_total(int64_t total) const {
    return allow_surplus_values ? total <= num_values : total == num_values;
  }
};

struct Bins {
  enum class Rule : uint8_t { even_in_probability, even_in_logit, boundaries };

  Rule rule;
  int32_t count;
  double per_unit;           // Bins in one unit of probability or logit.
  const double* boundaries;  // count - 1 of them.

  EMBMODS_SHARED bool valid_boundary(int64_t i) const {
    return boundaries[i] >= boundaries[greater<int64_t>(i - 1, 0)];  // False for NaN.
  }
};

// The default rule: a correction to the logit, linear between evenly spaced knots.
struct Curve {
  const double* corrections;  // [segments, knots]; null under FBGEMM's rule.
  int32_t knots;
};

// FBGEMM's rule.
struct Counts {
  const double* examples;  // Null where only bin ids are wanted.
  const double* positives;
  double in_use_after;
  double weight;
};

struct CalibratePlan {
  Examples examples;
  Bins bins;
  Curve curve;
  Counts counts;
  // Each result may be null.
  void* probabilities;
  void* derivatives;
  int64_t* bin_ids;
  Dtype dtype;
};

// One set of running sums.
struct Tally {
  double* examples;
  double* positives;
  double* logit_sums;
  double* squared_weights;  // [segments, 2]: of positives, of negatives.
  int64_t* num_skipped;
};

struct Observations {
  Floats labels;
  Floats weights;
  double negative_weight;
};

struct UpdatePlan {
  Examples examples;
  Bins bins;
  Observations observations;
  double decay;
  std::vector<Tally> tallies;
};

}  // namespace embmods
