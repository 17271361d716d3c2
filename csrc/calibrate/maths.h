// The maths of one example, for the CPU and CUDA kernels. It has no branches, so loops vectorise.
#pragma once

#include "calibrate/plan.h"

namespace embmods {

// Every other term of the Taylor series of exp(r), from `term` on, by Horner's rule in r * r. The
// two halves of the series do not wait for each other.
template <int degree, int term, int64_t factorial = 1, class T>
EMBMODS_SHARED T half_series(T square) {
  constexpr T coefficient = static_cast<T>(1.0 / factorial);
  if constexpr (term + 2 > degree) {
    return coefficient;
  } else {
    constexpr int64_t next = factorial * (term + 1) * (term + 2);
    return coefficient + square * half_series<degree, term + 2, next>(square);
  }
}

// exp(x) = 2^n exp(r), with |r| <= log(2) / 2. An even degree errs so that the result never falls
// from one n to the next. x has passed through `exponent_for`.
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
  const T rounded = x * static_cast<T>(1.4426950408889634) + rounder;
  const T n = rounded - rounder;
  const T r = x - n * log2_high - n * log2_low;
  const T square = r * r;
  const T series =
      1 + (r * half_series<degree, 1>(square) + square * half_series<degree, 2, 2>(square));
  return series * bits_as<T>(bits_as<Bits>(rounded) << mantissa_bits);
}

// The sigmoid in three steps, which the CPU runs as three loops: one long chain would stall it.
// At the upper limit, the exponential is infinite.
template <class T>
EMBMODS_SHARED T exponent_for(T z) {
  constexpr bool single = sizeof(T) == 4;
  return clamped(-z, static_cast<T>(single ? -80 : -700), static_cast<T>(single ? 88.7 : 709.7));
}

// Accurate to the last bits of `Result`, though it may compute in a wider T.
template <class Result, class T>
EMBMODS_SHARED T odds_against(T exponent) {
  return exponential<sizeof(Result) == 4 ? 8 : 12>(exponent);
}

template <class T>
EMBMODS_SHARED T probability_at(T odds) {
  return 1 / (1 + odds);
}

template <class Result, class T>
EMBMODS_SHARED Result sigmoid(T z) {
  return probability_at(static_cast<Result>(odds_against<Result>(exponent_for(z))));
}

template <class Logit>
EMBMODS_SHARED double rounded_as(double z) {
  return convert<double>(convert<Logit>(z));
}

// Bins are closed on the right, and the end bins take all beyond them. NaN gives 0.
EMBMODS_SHARED int32_t even_bin(double position, int32_t count) {
  const double inside = lesser(greater(1.0, position), static_cast<double>(count));
  // Adding this rounds to a whole number, and leaves it in the low bits.
  const double rounded = inside + 0x1p52;
  return static_cast<int32_t>(bits_as<int64_t>(rounded) - (rounded - 0x1p52 >= inside));
}

// Finds the bins of `count` examples, a multiple of n. The searches of n examples overlap.
template <int n, class T>
EMBMODS_SHARED void find_bins(const Bins& bins, int64_t count, const double* z, const T* p,
                              int32_t* __restrict bin) {
  if (bins.rule == Bins::Rule::even_in_logit) {
    for (int64_t i = 0; i < count; ++i) {
      bin[i] = even_bin((z[i] - kMinLogit) * bins.per_unit, bins.count);
    }
  } else if (bins.rule == Bins::Rule::even_in_probability) {
    for (int64_t i = 0; i < count; ++i) bin[i] = even_bin(p[i] * bins.per_unit, bins.count);
  } else {
    for (const T* end = p + count; p != end; p += n, bin += n) {
      for (int i = 0; i < n; ++i) bin[i] = 0;
      for (int32_t candidates = bins.count; candidates > 1; candidates -= candidates / 2) {
        const int32_t step = candidates / 2;
        for (int i = 0; i < n; ++i) bin[i] += step & -(bins.boundaries[bin[i] + step - 1] < p[i]);
      }
    }
  }
}

// Where a logit lies on the curve of its segment.
struct CurvePlace {
  int32_t knot;   // The one before it, among all corrections.
  double offset;  // From there, in steps between knots.
};

// The end pieces go on beyond the knots, but not to infinity, where a level one would give NaN.
constexpr double kCurveReach = 1e9;

EMBMODS_SHARED double knots_per_logit(const Curve& curve) {
  return (curve.knots - 1) / kLogitSpan;
}

EMBMODS_SHARED CurvePlace place_on(const Curve& curve, int32_t segment, double z) {
  const double position = (z - kMinLogit) * knots_per_logit(curve);
  const auto knot = static_cast<int32_t>(lesser(greater(0.0, position), curve.knots - 2.0));
  return {segment * curve.knots + knot, position - knot};
}

struct Calibration {
  double probability;
  double derivative;
};

// The corrections at the two knots around a logit. Curves are applied in double, so that rounding
// the result never reverses the order of two logits.
struct CurvePiece {
  double before, after;

  EMBMODS_SHARED double corrected(double z, double offset) const {
    return z + (before + clamped(offset, -kCurveReach, kCurveReach) * (after - before));
  }

  // Adds the derivative to p, the sigmoid of the corrected logit.
  EMBMODS_SHARED Calibration result(const Curve& curve, double offset, double p) const {
    const bool sloped = (offset > -kCurveReach) & (offset < kCurveReach);
    return {p, (1 + (sloped ? (after - before) * knots_per_logit(curve) : 0.0)) * (p * (1 - p))};
  }
};

EMBMODS_SHARED Calibration blend(const Counts& counts, double examples, double positives,
                                 double p) {
  const bool in_use = examples > counts.in_use_after;
  const double blended = positives / examples * counts.weight + (1 - counts.weight) * p;
  return {in_use ? blended : p, (in_use ? 1 - counts.weight : 1.0) * p * (1 - p)};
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
