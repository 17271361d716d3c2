#pragma once

#include "copy/routing.h"
#include "copy/row_plan.h"

namespace embmods {

// Such an input is no source of its own: slices of one tensor mostly come in a row.
inline bool repeats_previous(TensorList inputs, int64_t i) {
  return i > 0 && inputs[i].is_same(inputs[i - 1]);
}

// For routes that keep the rows of matrices, of which there is at least one. Returns nothing for
// what only the general plan can do: rare casts and sums, and very long rows.
std::optional<RowProgram> program_rows(TensorList inputs, const Routing& routing);

}  // namespace embmods
