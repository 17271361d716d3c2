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
    const double z = reader.logit(i);
    const int32_t segment = reader.segment(i);
    if (plan.curve.corrections) {
      const CurvePoint point = on_curve(plan.curve, segment, z);
      const double p = plan.examples.logits.dtype == Dtype::float64 ? sigmoid<double>(point.logit)
                                                                    : sigmoid<float>(point.logit);
      return write(i, p, point.slope * (p * (1 - p)));
    }
    const double p = reader.probability(z);
    const int32_t bin_id = reader.bin_id(segment, z, p);
    const bool is_number = z == z;
    if (plan.bin_ids) plan.bin_ids[i] = is_number ? bin_id : -1;
    if (!plan.probabilities) return;
    const Blend blended = blend(plan.counts, is_number ? plan.counts.examples[bin_id] : 0,
                                is_number ? plan.counts.positives[bin_id] : 0, p);
    write(i, blended.probability, blended.share_of_p * p * (1 - p));
  }

  EMBMODS_DEVICE void write(int64_t i, double probability, double derivative) const {
    with_float(plan.dtype, [&](auto type) {
      using T = decltype(type);
      static_cast<T*>(plan.probabilities)[i] = convert<T>(probability);
      if (plan.derivatives) static_cast<T*>(plan.derivatives)[i] = convert<T>(derivative);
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
