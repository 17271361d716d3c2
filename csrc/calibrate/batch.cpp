#include "calibrate/batch.h"

#include "runtime/launch.h"

namespace embmods {
namespace {

void check_binning(const Binning& binning) {
  TORCH_CHECK_VALUE(binning.positive_weight > 0 && std::isfinite(binning.positive_weight),
                    "positive_weight is ", binning.positive_weight,
                    ", expected a finite number above 0");
  TORCH_CHECK_VALUE(binning.span > 0 && std::isfinite(binning.span),
                    "upper_bound - lower_bound is ", binning.span,
                    ", expected a finite number above 0");
  TORCH_CHECK_VALUE(at_most(1, binning.num_bins) && at_most(binning.num_bins, kMaxTableSize),
                    "num_bins is ", binning.num_bins, ", expected 1 to ", kMaxTableSize);
  TORCH_CHECK_VALUE(
      at_most(0, binning.num_segments) && at_most(binning.num_segments, kMaxTableSize) &&
          at_most((binning.num_segments + 1) * binning.num_bins, kMaxTableSize),
      "num_segments is ", binning.num_segments,
      ", expected 0 or more, with (num_segments + 1) * num_bins at most ", kMaxTableSize);
}

}  // namespace

Batch::Batch(const Tensor& logits, const OptionalTensor& segment_value,
             const OptionalTensor& segment_lengths, const Binning& binning, bool as_fbgemm)
    : as_fbgemm_(as_fbgemm) {
  arguments.check_floats(logits, "logits");
  count_ = logits.sym_numel();
  check_binning(binning);
  table_size_ = (binning.num_segments + 1) * binning.num_bins;
  if (binning.boundaries) {
    check_float64(*binning.boundaries, "bin_boundaries");
    TORCH_CHECK_VALUE(same_size(binning.boundaries->sym_numel() + 1, binning.num_bins),
                      "bin_boundaries has ", binning.boundaries->sym_numel(),
                      " entries, expected one fewer than num_bins, ", binning.num_bins);
  }
  TORCH_CHECK_VALUE(segment_value || !segment_lengths,
                    "segment_value is None, expected the values that segment_lengths counts");
  if (segment_value) arguments.check_ints(*segment_value, "segment_value");
  if (segment_lengths) {
    arguments.check_ints(*segment_lengths, "segment_lengths");
    check_one_for_each_logit(*segment_lengths, "segment_lengths");
  } else if (segment_value) {
    check_one_for_each_logit(*segment_value, "segment_value");
  }
  if (arguments.device().is_meta()) return;

  examples.logits = as_floats(flat(logits));
  examples.count = logits.numel();
  examples.shift = std::log(binning.positive_weight);
  examples.round_to_logits = as_fbgemm;
  examples.has_segments = segment_value.has_value();
  examples.allow_surplus_values = as_fbgemm;
  examples.num_segments = static_cast<int32_t>(binning.num_segments.expect_int());
  if (segment_value) {
    examples.segment_value = as_ints(flat(*segment_value));
    examples.num_values = segment_value->numel();
  }
  if (segment_lengths) examples.segment_lengths = as_ints(flat(*segment_lengths));
  // With no lengths, there is nothing for a kernel to add up.
  if (examples.count == 0 && segment_lengths) explain_fault();

  bins.count = static_cast<int32_t>(binning.num_bins.expect_int());
  if (binning.boundaries) {
    bins.rule = Bins::Rule::boundaries;
    bins.boundaries = dense_doubles(*binning.boundaries);
  } else {
    bins.rule = binning.even_in_logit ? Bins::Rule::even_in_logit : Bins::Rule::even_in_probability;
    bins.per_unit = bins.count / (binning.even_in_logit ? kLogitSpan : binning.span);
  }
}

void Batch::check_float64(const Tensor& table, Name name) {
  arguments.check(table, name);
  TORCH_CHECK_TYPE(table.scalar_type() == at::kDouble, name, " is ", spelled(table.scalar_type()),
                   ", expected torch.float64. If a scripted or exported model was cast, cast the "
                   "model before scripting or exporting it instead");
}

void Batch::check_table(const Tensor& table, Name name) {
  check_float64(table, name);
  const SymInt size = table.sym_numel();
  TORCH_CHECK_VALUE(as_fbgemm_ ? at_most(table_size_, size) : same_size(size, table_size_), name,
                    " has ", size, " entries, expected ", table_size_,
                    ", (num_segments + 1) * num_bins");
}

void Batch::check_one_for_each_logit(const Tensor& tensor, Name name) {
  const SymInt size = tensor.sym_numel();
  TORCH_CHECK_VALUE(as_fbgemm_ ? at_most(count_, size) : same_size(size, count_), name, " has ",
                    size, " elements, expected ", count_, ", one for each logit");
}

Tensor Batch::flat(const Tensor& tensor) {
  return tensor.dim() == 1 ? tensor : copies_.emplace_back(tensor.reshape(-1));
}

const double* Batch::dense_doubles(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.const_data_ptr<double>();
  return copies_.emplace_back(tensor.contiguous()).const_data_ptr<double>();
}

void Batch::explain_fault() const {
  if (examples.segment_lengths.data || examples.count == 0) {
    int64_t total = 0;
    for (int64_t i = 0; i < examples.count; ++i) {
      const int64_t size = examples.segment_lengths[i];
      TORCH_CHECK_VALUE(examples.valid_length(size), Name("segment_lengths", i), " is ", size,
                        ", expected 0 to ", examples.num_values, ", the length of segment_value");
      total += size;
    }
    TORCH_CHECK_VALUE(examples.valid_total(total), "segment_lengths sums to ", total, ", expected ",
                      examples.num_values, ", the length of segment_value");
  }
  for (int64_t i = 0; bins.boundaries && i < bins.count - 1; ++i) {
    TORCH_CHECK_VALUE(bins.valid_boundary(i), Name("bin_boundaries", i), " is ", bins.boundaries[i],
                      ", expected numbers that never fall");
  }
}

}  // namespace embmods
