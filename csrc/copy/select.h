#pragma once

#include "copy/planner.h"
#include "runtime/checks.h"
#include "runtime/operator.h"

namespace embmods {

inline const Operator<Tensors(TensorList, TensorList)> select_op("embmods::grouped_index_select");
inline const Operator<Tensors(TensorList, TensorList, SymIntArrayRef)> index_add_op(
    "embmods::grouped_index_add");

// Throws for the first of index[first:first + count] that is not one of `rows` rows, if any is.
void explain_bad_index(Ints index, int64_t first, int64_t count, int64_t rows, Name name,
                       int64_t group);

// Sums `count` rows of `width` elements, which start at `values`, into a contiguous table.
IndexAdd plan_index_add(char* table, int64_t rows, int64_t width, const char* values,
                        int64_t value_stride, ScalarType dtype, Ints index, int64_t count);

}  // namespace embmods
