#pragma once

#include "calibrate/batch.h"
#include "runtime/operator.h"

namespace embmods {

// Probabilities, bin ids and derivatives. One that was not asked for is empty.
using Calibrated = std::tuple<Tensor, Tensor, Tensor>;

// The operator behind every calibration. `tables` picks the rule: none for bin ids alone, a curve,
// or the numbers of examples and of positives.
inline const Operator<Calibrated(
    const Tensor& logits, const OptionalTensor& segment_value,
    const OptionalTensor& segment_lengths, TensorList tables, const OptionalTensor& bin_boundaries,
    SymInt num_bins, SymInt num_segments, double positive_weight, bool even_in_logit, double span,
    SymInt bin_ctr_in_use_after, double bin_ctr_weight_value, bool as_fbgemm, bool with_derivative)>
    calibrate_op("embmods::calibrate");

}  // namespace embmods
