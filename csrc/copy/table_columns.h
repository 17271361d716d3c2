#pragma once

#include "runtime/operator.h"

namespace embmods {

// Moves columns as `table` says: {permutes, in_shapes}, or {offsets, permute, output offsets}.
inline const Operator<Tensors(TensorList inputs, TensorList table, SymIntArrayRef out_widths,
                              bool reverse)>
    route_columns_op("embmods::route_columns");

// The width of the result of a permutation, for a table on the CPU.
int64_t permuted_width(const Tensor& pooled_embs, TensorList table);

}  // namespace embmods
