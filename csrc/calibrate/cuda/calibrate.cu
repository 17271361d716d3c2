// Runs a CalibratePlan on CUDA, with a thread for each example.
#include "calibrate/cuda/examples.h"

namespace embmods {
namespace {

struct Calibrate {
  ExampleReader reader;
  CalibratePlan plan;

  EMBMODS_DEVICE void operator()(int64_t i) const {
    reader.check(i);
    if (i >= plan.examples.count) return;
    plan.examples.logits.dtype == Dtype::float64 ? calibrate<double>(i) : calibrate<float>(i);
  }

  template <class Real>
  EMBMODS_DEVICE void calibrate(int64_t i) const {
    const double z = reader.logit(i);
    const int32_t segment = reader.segment(i);
    if (plan.curve.corrections) {
      const CurveMaths curve(plan.curve);
      const CurvePlace place = curve.place(segment, z);
      const double* knot = plan.curve.corrections + place.knot;
      const CurvePiece piece{knot[0], knot[1]};
      const Real p = sigmoid(static_cast<Real>(curve.corrected(piece, place.start, place.offset)));
      return write<Real>(
          i, {p, derivative_at(static_cast<Real>(curve.slope(piece, place.offset)), p)});
    }
    const auto p = static_cast<Real>(reader.probability(z));
    const int32_t bin_id = reader.bin_id(segment, z, p);
    if (plan.bin_ids) plan.bin_ids[i] = z == z ? bin_id : -1;
    if (!plan.probabilities) return;
    const Counts& counts = plan.counts;
    write(i, blend(counts,
                   bin_term<Real>(counts, counts.examples[bin_id], counts.positives[bin_id]), p));
  }

  template <class Real>
  EMBMODS_DEVICE void write(int64_t i, Calibration<Real> result) const {
    with_float(plan.dtype, [&](auto type) {
      using T = decltype(type);
      static_cast<T*>(plan.probabilities)[i] = convert<T>(result.probability);
      if (plan.derivatives) static_cast<T*>(plan.derivatives)[i] = convert<T>(result.derivative);
    });
  }
};

}  // namespace

template <>
bool run<Target::cuda>(const CalibratePlan& plan, Services& services) {
  const ExampleReader reader(plan.examples, plan.bins, services);
  launch_threads(services, Calibrate{reader, plan}, reader.threads_to_check());
  return true;
}

}  // namespace embmods
