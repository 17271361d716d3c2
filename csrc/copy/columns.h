#pragma once

#include "runtime/checks.h"
#include "runtime/operator.h"

namespace embmods {

// Checks a list of 2-D tensors with one batch size.
void check_batch(Arguments& arguments, TensorList values, const char* name);

inline const Operator<Tensors(TensorList, IntArrayRef, IntArrayRef, IntArrayRef, IntArrayRef,
                              std::optional<ScalarType>)>
    regroup_op("embmods::regroup_pooled_embeddings");

}  // namespace embmods
