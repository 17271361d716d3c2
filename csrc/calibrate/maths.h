// The maths of one example, for the CPU and CUDA kernels. It has no branches, so loops vectorise.
#pragma once

#include "calibrate/plan.h"

namespace embmods {

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class T>
struct Range {
  T low, high;

  EMBMODS_SHARED T clamp(T value) const { return clamped(value, low, high); }
  // As clamp, but NaN gives `low`.
  EMBMODS_SHARED T confine(T value) const { return lesser(greater(low, value), high); }
};

// GCC clamps with two instructions only where it cannot see the limits, and else with up to eight.
template <class T>
EMBMODS_SHARED Range<T> unforeseen(Range<T> range) {
#if !defined(__CUDA_ARCH__)
  asm("" : "+m"(range));
#endif
  return range;
}

// What `exponential` takes. At the upper limit, it is infinite.
template <class T>
EMBMODS_SHARED Range<T> exponents() {
  return sizeof(T) == 4 ? Range<T>{-80, 89} : Range<T>{-700, 710};
}

// exp(r) for r from 0 to log(2). The coefficients are positive, so rounding cannot make it fall.
// They are fitted to a relative error of 2e-9.
EMBMODS_SHARED float exp_series(float r) {
  const float tail = 0.041914992f + r * (0.00779227167f + r * 0.00194877037f);
  return 1 + r * (0.999999821f + r * (0.500005841f + r * (0.166610137f + r * tail)));
}

// The same in double: Taylor's series from `term` on.
template <int term = 0, int64_t factorial = 1>
EMBMODS_SHARED double exp_series(double r) {
  if constexpr (term == 16) {
    return 1.0 / factorial;
  } else {
    return 1.0 / factorial + r * exp_series<term + 1, factorial*(term + 1)>(r);
  }
}

// exp(x) = 2^n exp(r). In float it never falls, which a test checks for every x.
template <class T>
EMBMODS_SHARED T exponential(T x) {
  constexpr bool single = sizeof(T) == 4;
  constexpr int mantissa_bits = single ? 23 : 52;
  // Adding this rounds to an integer, and leaves n plus the exponent's bias in the low bits.
  constexpr T rounder = static_cast<T>(single ? 0x1.8p23 + 127 : 0x1.8p52 + 1023);
  // log(2) in two parts, the first with so few bits that n times it is exact.
  constexpr T log2_high = static_cast<T>(single ? 0.693359375 : 0.693147180369123816490);
  constexpr T log2_low = static_cast<T>(single ? -2.12194440e-4 : 1.90821492927058770002e-10);
  // Taking off a half rounds down; a little less keeps exp(0) exact.
  const T rounded = x * static_cast<T>(1.4426950408889634) - static_cast<T>(0.4999) + rounder;
  const T n = rounded - rounder;
  const T r = x - n * log2_high - n * log2_low;
  return exp_series(r) * bits_as<T>(bits_as<Bits<T>>(rounded) << mantissa_bits);
}

template <class T>
EMBMODS_SHARED T probability_at(T odds_against) {
  return 1 / (1 + odds_against);
}

template <class T>
EMBMODS_SHARED T sigmoid(T z) {
  return probability_at(exponential(exponents<T>().clamp(-z)));
}

template <class Logit>
EMBMODS_SHARED double rounded_as(double z) {
  return convert<double>(convert<Logit>(z));
}

// Bins are closed on the right, and the end bins take all beyond them. NaN gives 0.
EMBMODS_SHARED int32_t even_bin(double position, Range<double> ends) {
  const double inside = ends.confine(position);
  // Adding this rounds to a whole number, and leaves it in the low bits.
  const double rounded = inside + 0x1p52;
  return static_cast<int32_t>(bits_as<int64_t>(rounded) - (rounded - 0x1p52 >= inside));
}

// Finds the bins of `count` examples, a multiple of n. The searches of n examples overlap.
template <int n, class T>
EMBMODS_SHARED void find_bins(const Bins& bins, int64_t count, const double* z, const T* p,
                              int32_t* __restrict bin) {
  const Range<double> ends = unforeseen(Range<double>{1, static_cast<double>(bins.count)});
  if (bins.rule == Bins::Rule::even_in_logit) {
    for (int64_t i = 0; i < count; ++i) {
      bin[i] = even_bin((z[i] - kMinLogit) * bins.per_unit, ends);
    }
  } else if (bins.rule == Bins::Rule::even_in_probability) {
    for (int64_t i = 0; i < count; ++i) bin[i] = even_bin(p[i] * bins.per_unit, ends);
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
  double start;   // The logit at that knot.
  double offset;  // From there, in steps between knots.
};

// The corrections at the two knots around a logit.
struct CurvePiece {
  double before, after;
};

// Each step is one that rounding cannot make fall, so a rising curve keeps the order of any logits.
struct CurveMaths {
  EMBMODS_SHARED explicit CurveMaths(const Curve& curve)
      : knots(curve.knots),
        knots_per_logit((knots - 1) / kLogitSpan),
        step(kLogitSpan / (knots - 1)),
        pieces(unforeseen(Range<double>{0, knots - 2.0})),
        reach(unforeseen(Range<double>{-1e9, 1e9})) {}

  EMBMODS_SHARED CurvePlace place(int32_t segment, double z) const {
    const double position = (z - kMinLogit) * knots_per_logit;
    const auto knot = static_cast<int32_t>(pieces.confine(position));
    return {segment * knots + knot, kMinLogit + knot * step, position - knot};
  }

  EMBMODS_SHARED double corrected(CurvePiece piece, double start, double offset) const {
    const double first = start + piece.before, last = (start + step) + piece.after;
    const double inside = reach.clamp(offset);
    return first + inside * (last - first) + (offset - inside) * step;
  }

  EMBMODS_SHARED double slope(CurvePiece piece, double offset) const {
    const bool sloped = (offset > reach.low) & (offset < reach.high);
    return 1 + (sloped ? (piece.after - piece.before) * knots_per_logit : 0.0);
  }

  int32_t knots;
  double knots_per_logit, step;
  Range<double> pieces;
  // The end pieces go on beyond the knots, but not to infinity, where a level one would give NaN.
  Range<double> reach;
};

template <class T>
struct Calibration {
  T probability;
  T derivative;
};

// For a result that is base + slope * p, or the sigmoid p of something that has this slope.
template <class T>
EMBMODS_SHARED T derivative_at(T slope, T p) {
  return slope * (p * (1 - p));
}

// What a bin adds to the result under FBGEMM's rule. Only one that is not in use gives -0.
template <class T>
EMBMODS_SHARED T bin_term(const Counts& counts, double examples, double positives) {
  const T term = static_cast<T>(positives / examples * counts.weight) + 0;
  return examples > counts.in_use_after ? term : -T{0};
}

template <class T>
EMBMODS_SHARED Calibration<T> blend(const Counts& counts, T term, T p) {
  const bool in_use = bits_as<Bits<T>>(term) != bits_as<Bits<T>>(-T{0});
  const T share = in_use ? static_cast<T>(1 - counts.weight) : 1;
  return {term + share * p, derivative_at(share, p)};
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
