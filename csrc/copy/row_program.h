#pragma once

#include "copy/routing.h"
#include "copy/row_plan.h"

namespace embmods {

// For routes that keep the rows of matrices, of which there is at least one. Returns nothing for
// what is left to the general plan: rare casts and sums, and very long rows or pieces.
std::optional<RowProgram> program_rows(TensorList inputs, const Routing& routing);

}  // namespace embmods
