// The maths of one example, for the CPU and CUDA kernels. It has no branches, so loops vectorise.
#pragma once

#include "calibrate/plan.h"

namespace embmods {

// The Taylor series of exp(r) from its `term`-th term on, by Horner's rule.
template <int degree, int term = 0, int64_t factorial = 1, class T>
EMBMODS_SHARED T exp_series(T r) {
  constexpr T coefficient = static_cast<T>(1.0 / factorial);
  if constexpr (term == degree) {
    return coefficient;
  } else {
    return coefficient + r * exp_series<degree, term + 1, factorial*(term + 1)>(r);
  }
}

// exp(x) = 2^n exp(r), with |r| <= log(2) / 2. An even degree errs so that the result never falls
// from one n to the next.
template <int degree, class T>
EMBMODS_SHARED T exponential(T x) {
  constexpr bool single = sizeof(T) == 4;
  using Bits = std::conditional_t<single, uint32_t, uint64_t>;
  constexpr int mantissa_bits = single ? 23 : 52;
  // Adding this rounds to an integer, and leaves n plus the exponent's bias in the low bits.
  constexpr T rounder = static_cast<T>(single ? 0x1.8p23 + 127 : 0x1.8p52 + 1023);
  // log(2) in two parts, the first with so few bits that n times it is exact.
  constexpr T log2_high = static_cast<T>(single ? 0.693359375 : 0.693147180369123816490);
  constexpr T log2_low = static_cast<T>(single ? -2.12194440e-4 : 1.90821492927058770002e-10);
  // At the upper limit, 2^n is infinite.
  x = clamped(x, static_cast<T>(single ? -80 : -700), static_cast<T>(single ? 88.7 : 709.7));
  const T rounded = x * static_cast<T>(1.4426950408889634) + rounder;
  const T n = rounded - rounder;
  const T r = x - n * log2_high - n * log2_low;
  return exp_series<degree>(r) * bits_as<T>(bits_as<Bits>(rounded) << mantissa_bits);
}

// Accurate to the last bits of `Result`, though it may compute in a wider T.
template <class Result, class T>
EMBMODS_SHARED T sigmoid(T z) {
  constexpr int degree = sizeof(Result) == 4 ? 8 : 12;
  return 1 / (1 + exponential<degree>(-z));
}

template <class Logit>
EMBMODS_SHARED double rounded_as(double z) {
  return convert<double>(convert<Logit>(z));
}

// Bins are closed on the right, and the end bins take all beyond them. NaN gives 0.
EMBMODS_SHARED int32_t even_bin(double position, int32_t count) {
  const double inside = lesser(position > 1 ? position : 1.0, static_cast<double>(count));
  const int32_t below = static_cast<int32_t>(inside);
  return static_cast<int32_t>(below == inside ? inside - 1 : inside);
}

// Finds the bins of n examples together, so that their searches overlap.
template <int n, class T>
EMBMODS_SHARED void find_bins(const Bins& bins, const double* z, const T* p, int32_t* bin) {
  if (bins.rule == Bins::Rule::even_in_logit) {
    for (int i = 0; i < n; ++i) bin[i] = even_bin((z[i] - kMinLogit) * bins.per_unit, bins.count);
  } else if (bins.rule == Bins::Rule::even_in_probability) {
    for (int i = 0; i < n; ++i) bin[i] = even_bin(p[i] * bins.per_unit, bins.count);
  } else {
    for (int i = 0; i < n; ++i) bin[i] = 0;
    for (int32_t candidates = bins.count; candidates > 1; candidates -= candidates / 2) {
      const int32_t step = candidates / 2;
      for (int i = 0; i < n; ++i) bin[i] += step & -(bins.boundaries[bin[i] + step - 1] < p[i]);
    }
  }
}

struct CurvePoint {
  double logit;
  double slope;
};

EMBMODS_SHARED CurvePoint on_curve(const Curve& curve, int32_t segment, double z) {
  const double last = curve.knots - 1, per_logit = last / kLogitSpan;
  const double position = (z - kMinLogit) * per_logit;
  const double inside = lesser(position > 0 ? position : 0.0, last);
  const int32_t knot = lesser(static_cast<int32_t>(inside), curve.knots - 2);
  const int32_t at = segment * curve.knots + knot;
  const double start = curve.corrections[at], rise = curve.corrections[at + 1] - start;
  // The end pieces go on beyond the knots, but not to infinity, where a level one would give NaN.
  const double reach = clamped(position, -1e9, 1e9);
  return {z + (start + (reach - knot) * rise), 1 + (reach == position ? rise * per_logit : 0.0)};
}

struct Blend {
  double probability;
  double share_of_p;
};

EMBMODS_SHARED Blend blend(const Counts& counts, double examples, double positives, double p) {
  const bool in_use = examples > counts.in_use_after;
  const double blended = positives / examples * counts.weight + (1 - counts.weight) * p;
  return {in_use ? blended : p, in_use ? 1 - counts.weight : 1.0};
}

EMBMODS_SHARED bool valid_label(double label) {
  return (label >= 0) & (label <= 1);
}

EMBMODS_SHARED bool valid_weight(double weight) {
  return (weight >= 0) & (weight <= 0x1.fffffffffffffp1023);
}

// What one example adds to a tally.
struct Contribution {
  double example, positive, logit_sum, squared_positive, squared_negative;
};

EMBMODS_SHARED Contribution contribution(double z, double label, double weight,
                                         double negative_weight) {
  const double of_negative = weight * negative_weight;
  const double positive = weight * label, negative = of_negative * (1 - label);
  // Without down-sampling, an example counts exactly its weight, whatever its label.
  const double example = negative_weight == 1 ? weight : positive + negative;
  const double logit = clamped(z, -kSummedLogitLimit, kSummedLogitLimit);
  return {example, positive, example * logit, weight * positive, of_negative * negative};
}

}  // namespace embmods
