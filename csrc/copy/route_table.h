// Column routes that are held in tensors, as FBGEMM's operators pass them. The CPU reads them to
// make an ordinary plan; on CUDA the kernel reads them, so that no call waits for the device.
#pragma once

#include <vector>

#include "copy/plan.h"

namespace embmods {

struct ColumnRoute {
  int64_t input, output, input_start, output_start, width;

  EMBMODS_SHARED ColumnRoute reversed() const {
    return {output, input, output_start, input_start, width};
  }
};

EMBMODS_SHARED bool within(int64_t start, int64_t width, int64_t limit) {
  return in_range(start, limit + 1) && in_range(width, limit - start + 1);
}

struct RouteTable {
  int64_t count;
  // Either rows that start with the five numbers of a route, and the width of each input...
  Ints rows;
  int64_t row_length;
  Ints input_widths;
  // ...or a permutation of the features of one tensor.
  Ints permute;
  Ints offsets;
  Ints output_offsets;
  int64_t num_features;

  // A feature that does not exist gives a width of -1.
  EMBMODS_SHARED ColumnRoute operator[](int64_t i) const {
    if (rows.data) {
      const int64_t at = i * row_length;
      return {rows[at], rows[at + 1], rows[at + 2], rows[at + 3], rows[at + 4]};
    }
    const int64_t feature = permute[i];
    if (!in_range(feature, num_features)) return {0, 0, 0, 0, -1};
    const int64_t start = offsets[feature], end = offsets[feature + 1];
    return {0, 0, start, output_offsets.data ? output_offsets[i] : 0,
            start >= 0 && end >= start ? end - start : -1};
  }

  // The width that the table expects of an input.
  EMBMODS_SHARED int64_t input_width(int64_t input) const {
    return offsets.data ? offsets[num_features] : input_widths[input];
  }
};

// Fills the targets from the sources. Forward, each column comes from exactly one route; in
// reverse, it is the sum of any number.
struct RouteTablePlan {
  RouteTable table;
  bool reverse;
  int64_t batch;
  int64_t element_size;
  Dtype dtype;  // What to sum in reverse: a complex element is two of these.
  std::vector<Matrix> sources;
  std::vector<Matrix> targets;
};

}  // namespace embmods
