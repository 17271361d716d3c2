// FBGEMM's calibration operators.
#include "calibrate/calibrate.h"

namespace embmods {
namespace {

using Result = std::tuple<Tensor, Tensor>;

Result calibrate_as_fbgemm(const Tensor& logit, const OptionalTensor& segment_value,
                           const OptionalTensor& segment_lengths, const Tensor& examples,
                           const Tensor& positives, const Binning& binning,
                           const SymInt& in_use_after, double weight) {
  auto [probabilities, bin_ids, none] =
      calibrate_op(logit, segment_value, segment_lengths, TensorList{examples, positives},
                   binning.boundaries, binning.num_bins, binning.num_segments,
                   binning.positive_weight, false, binning.span, in_use_after, weight, true, false);
  return {std::move(probabilities), std::move(bin_ids)};
}

Result plain(const Tensor& logit, const Tensor& examples, const Tensor& positives,
             double positive_weight, double lower_bound, double upper_bound, SymInt in_use_after,
             double weight) {
  Arguments().check(examples, "bin_num_examples");
  return calibrate_as_fbgemm(
      logit, {}, {}, examples, positives,
      {{}, examples.sym_numel(), 0, positive_weight, false, upper_bound - lower_bound},
      in_use_after, weight);
}

Result by_feature(const Tensor& logit, const Tensor& segment_value, const Tensor& segment_lengths,
                  SymInt num_segments, const Tensor& examples, const Tensor& positives,
                  SymInt num_bins, double positive_weight, double lower_bound, double upper_bound,
                  SymInt in_use_after, double weight) {
  return calibrate_as_fbgemm(
      logit, segment_value, segment_lengths, examples, positives,
      {{}, num_bins, num_segments, positive_weight, false, upper_bound - lower_bound}, in_use_after,
      weight);
}

Result by_boundaries(const Tensor& logit, const Tensor& segment_value,
                     const Tensor& segment_lengths, SymInt num_segments, const Tensor& examples,
                     const Tensor& positives, const Tensor& bin_boundaries, double positive_weight,
                     SymInt in_use_after, double weight) {
  Arguments().check(bin_boundaries, "bin_boundaries");
  return calibrate_as_fbgemm(
      logit, segment_value, segment_lengths, examples, positives,
      {bin_boundaries, bin_boundaries.sym_numel() + 1, num_segments, positive_weight, false},
      in_use_after, weight);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  define_adapter(m,
                 "histogram_binning_calibration(Tensor logit, Tensor bin_num_examples, "
                 "Tensor bin_num_positives, float positive_weight, float lower_bound, "
                 "float upper_bound, SymInt bin_ctr_in_use_after, float bin_ctr_weight_value) "
                 "-> (Tensor, Tensor)",
                 plain);
  define_adapter(m,
                 "histogram_binning_calibration_by_feature(Tensor logit, Tensor segment_value, "
                 "Tensor segment_lengths, SymInt num_segments, Tensor bin_num_examples, "
                 "Tensor bin_num_positives, SymInt num_bins, float positive_weight, "
                 "float lower_bound, float upper_bound, SymInt bin_ctr_in_use_after, "
                 "float bin_ctr_weight_value) -> (Tensor, Tensor)",
                 by_feature);
  define_adapter(m,
                 "generic_histogram_binning_calibration_by_feature(Tensor logit, "
                 "Tensor segment_value, Tensor segment_lengths, SymInt num_segments, "
                 "Tensor bin_num_examples, Tensor bin_num_positives, Tensor bin_boundaries, "
                 "float positive_weight, SymInt bin_ctr_in_use_after, float bin_ctr_weight_value) "
                 "-> (Tensor, Tensor)",
                 by_boundaries);
}

}  // namespace embmods
