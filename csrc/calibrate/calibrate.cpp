// Turning logits into probabilities and bin ids.
#include "calibrate/calibrate.h"

#include "calibrate/update.h"
#include "runtime/launch.h"
#include "runtime/output.h"

namespace embmods {
namespace {

void check_curve(Batch& batch, const Tensor& curve, const SymInt& num_segments) {
  batch.check_float64(curve, "curve");
  check_rank(curve, "curve", 2);
  TORCH_CHECK_VALUE(same_size(curve.sym_size(0), num_segments + 1) &&
                        at_most(2, curve.sym_size(1)) && at_most(curve.sym_numel(), kMaxTableSize),
                    "curve has shape ", curve.sym_sizes(), ", expected ", num_segments + 1,
                    " rows of 2 or more knots, and at most ", kMaxTableSize, " in all");
}

Calibrated calibrate(const Tensor& logits, const OptionalTensor& segment_value,
                     const OptionalTensor& segment_lengths, TensorList tables,
                     const OptionalTensor& bin_boundaries, SymInt num_bins, SymInt num_segments,
                     double positive_weight, bool even_in_logit, double span,
                     SymInt bin_ctr_in_use_after, double bin_ctr_weight_value, bool as_fbgemm,
                     bool with_derivative) {
  Batch batch(logits, segment_value, segment_lengths,
              {bin_boundaries, num_bins, num_segments, positive_weight, even_in_logit, span},
              as_fbgemm);
  TORCH_CHECK_VALUE(tables.size() <= 2, "tables has ", tables.size(), " entries, expected 0 to 2");
  const bool by_curve = tables.size() == 1, by_counts = tables.size() == 2;
  if (by_curve) check_curve(batch, tables[0], num_segments);
  if (by_counts) {
    batch.check_table(tables[0], "bin_num_examples");
    batch.check_table(tables[1], "bin_num_positives");
    TORCH_CHECK_VALUE(at_most(0, bin_ctr_in_use_after), "bin_ctr_in_use_after is ",
                      bin_ctr_in_use_after, ", expected 0 or more, as an empty bin has no rate");
    TORCH_CHECK_VALUE(bin_ctr_weight_value >= 0 && bin_ctr_weight_value <= 1,
                      "bin_ctr_weight_value is ", bin_ctr_weight_value, ", expected 0 to 1");
  }
  const at::Device device = batch.arguments.device();
  const ScalarType dtype =
      as_fbgemm ? logits.scalar_type() : promoted(at::kFloat, logits.scalar_type());
  const auto like_logits = [&](bool wanted) {
    return wanted ? new_output(logits.sym_sizes(), dtype, device) : new_output({0}, dtype, device);
  };
  Tensor probabilities = like_logits(!tables.empty());
  Tensor derivatives = like_logits(!tables.empty() && with_derivative);
  const bool with_bin_ids = tables.empty() || (by_counts && as_fbgemm);
  Tensor bin_ids = new_output({with_bin_ids ? logits.sym_numel() : 0}, at::kLong, device);
  if (!device.is_meta()) {
    CalibratePlan plan{batch.examples,
                       batch.bins,
                       {},
                       {},
                       probabilities.mutable_data_ptr(),
                       derivatives.mutable_data_ptr(),
                       bin_ids.mutable_data_ptr<int64_t>(),
                       kernel_dtype(dtype)};
    if (by_curve) {
      plan.curve = {batch.dense_doubles(tables[0]), static_cast<int32_t>(tables[0].size(1))};
    } else if (by_counts) {
      plan.counts = {batch.dense_doubles(tables[0]), batch.dense_doubles(tables[1]),
                     static_cast<double>(bin_ctr_in_use_after.expect_int()), bin_ctr_weight_value};
    }
    const auto run = [&] { return launch(plan, device); };
    if (!(by_counts ? read_between_updates(run) : run())) {
      batch.explain_fault();
      fail_on_changed_data();
    }
  }
  return {std::move(probabilities), std::move(bin_ids), std::move(derivatives)};
}

// Where it can, in memory from the cache.
Tensor product(const Tensor& grad, const Tensor& derivatives) {
  if (!is_unwatched({grad, derivatives})) return grad.mul(derivatives);
  Tensor result = new_output(derivatives.sym_sizes(), derivatives.scalar_type(), at::kCPU);
  return at::mul_out(result, grad, derivatives);
}

// The derivative is taken in the forward pass, since an update may change the tables before
// backward runs.
Calibrated calibrate_autograd(const Tensor& logits, const OptionalTensor& segment_value,
                              const OptionalTensor& segment_lengths, TensorList tables,
                              const OptionalTensor& bin_boundaries, SymInt num_bins,
                              SymInt num_segments, double positive_weight, bool even_in_logit,
                              double span, SymInt bin_ctr_in_use_after, double bin_ctr_weight_value,
                              bool as_fbgemm, bool with_derivative) {
  const bool record = !tables.empty() && needs_gradient(logits);
  Calibrated result = calibrate_op.below_autograd(
      logits, segment_value, segment_lengths, tables, bin_boundaries, num_bins, num_segments,
      positive_weight, even_in_logit, span, bin_ctr_in_use_after, bin_ctr_weight_value, as_fbgemm,
      with_derivative || record);
  if (!record) return result;
  const Tensor derivatives = std::get<2>(result);
  if (!with_derivative) std::get<2>(result) = derivatives.new_empty({0});
  record_backward("CalibrationDerivativeBackward", logits, derivatives, {},
                  [](const BackwardCall&) -> Tensors {
                    C10_THROW_ERROR(NotImplementedError, "calibration has no second derivative");
                  });
  record_backward(
      "CalibrationBackward", logits, std::get<0>(result), derivatives,
      [](const BackwardCall& call) { return Tensors{product(call.grads[0], call.saved[0])}; });
  return result;
}

Tensor calibrate_with_curve(const Tensor& logits, const OptionalTensor& segment_value,
                            const OptionalTensor& segment_lengths, const Tensor& curve,
                            double positive_weight) {
  TORCH_CHECK_TYPE(curve.defined(), "curve is None, expected a tensor");
  check_rank(curve, "curve", 2);
  return std::get<0>(calibrate_op(logits, segment_value, segment_lengths, curve, std::nullopt, 1,
                                  curve.sym_size(0) - 1, positive_weight, true, 1.0, 0, 0.0, false,
                                  false));
}

Tensor calibrate_with_counts(const Tensor& logits, const OptionalTensor& segment_value,
                             const OptionalTensor& segment_lengths, const Tensor& examples,
                             const Tensor& positives, const OptionalTensor& bin_boundaries,
                             int64_t num_bins, int64_t num_segments, double positive_weight,
                             int64_t in_use_after, double weight) {
  return std::get<0>(calibrate_op(
      logits, segment_value, segment_lengths, TensorList{examples, positives}, bin_boundaries,
      num_bins, num_segments, positive_weight, false, 1.0, in_use_after, weight, false, false));
}

Tensor calibration_bin_ids(const Tensor& logits, const OptionalTensor& segment_value,
                           const OptionalTensor& segment_lengths,
                           const OptionalTensor& bin_boundaries, int64_t num_bins,
                           int64_t num_segments, double positive_weight, bool even_in_logit) {
  return std::get<1>(calibrate_op(logits, segment_value, segment_lengths, TensorList(),
                                  bin_boundaries, num_bins, num_segments, positive_weight,
                                  even_in_logit, 1.0, 0, 0.0, false, false));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  define(
      m,
      "calibrate(Tensor logits, Tensor? segment_value, Tensor? segment_lengths, Tensor[] tables, "
      "Tensor? bin_boundaries, SymInt num_bins, SymInt num_segments, float positive_weight, "
      "bool even_in_logit, float span, SymInt bin_ctr_in_use_after, float bin_ctr_weight_value, "
      "bool as_fbgemm, bool with_derivative) -> (Tensor, Tensor, Tensor)",
      calibrate, calibrate_autograd);
  define_adapter(m,
                 "calibrate_with_curve(Tensor logits, Tensor? segment_value, "
                 "Tensor? segment_lengths, Tensor curve, float positive_weight) -> Tensor",
                 calibrate_with_curve);
  define_adapter(m,
                 "calibrate_with_counts(Tensor logits, Tensor? segment_value, "
                 "Tensor? segment_lengths, Tensor bin_num_examples, Tensor bin_num_positives, "
                 "Tensor? bin_boundaries, int num_bins, int num_segments, float positive_weight, "
                 "int bin_ctr_in_use_after, float bin_ctr_weight_value) -> Tensor",
                 calibrate_with_counts);
  define_adapter(
      m,
      "calibration_bin_ids(Tensor logits, Tensor? segment_value, Tensor? segment_lengths, "
      "Tensor? bin_boundaries, int num_bins, int num_segments, float positive_weight, "
      "bool even_in_logit) -> Tensor",
      calibration_bin_ids);
}

}  // namespace embmods
