// The plans of the copy engine, which its CPU and CUDA kernels share. Strides are in bytes.
#pragma once

#include <vector>

#include "common/element.h"

namespace embmods {

struct Matrix {
  char* data;
  int64_t row_stride;
  int64_t width;  // In elements.
};

// A source of a segment.
struct Term {
  const char* data;
  int64_t row_stride;
  int64_t block_stride;
  Dtype dtype;
};

// Writes rows x blocks runs of `width` elements, each the sum of its terms in order: no term
// gives zeros, and one a copy or a cast. Zeros and copies count in bytes (Dtype::byte).
struct Segment {
  char* data;
  int64_t rows;
  int64_t blocks;
  int64_t width;
  int64_t row_stride;
  int64_t block_stride;
  Ints index;  // If present, row r reads row index[r] of the terms.
  int64_t index_limit;
  int32_t first_term;
  int32_t num_terms;
  Dtype dtype;
  bool sums_in_double;
  bool fetches_rows = false;  // Indexed rows are unlikely to be in the cache.
};

// A segment with no target and no terms yet. Left so, and of no width, it only checks its indices.
inline Segment unplaced(int64_t rows, int64_t blocks, int64_t width, Ints index = {},
                        int64_t index_limit = 0) {
  return {nullptr, rows, blocks, width, 0, 0, index, index_limit, 0, 0, Dtype::byte, false};
}

inline int64_t row_bytes(const Segment& segment) {
  return segment.blocks * segment.width * size_of(segment.dtype);
}

// Whether neighbouring segments are best run together, as parts of the same rows.
inline bool in_one_band(const Segment& a, const Segment& b) {
  return a.rows == b.rows && a.row_stride != row_bytes(a) && b.row_stride != row_bytes(b);
}

// No two segments write the same element, so they may run in any order.
struct CopyPlan {
  std::vector<Segment> segments;
  std::vector<Term> terms;
};

// A segment with this many terms fits into one CUDA launch. The planner folds longer sums.
constexpr int64_t kMaxTerms = 32;

// The transpose of an indexed copy: row r of the contiguous `table` becomes the sum of the rows i
// of `values` with index[i] == r, in an order that depends on the indices alone.
struct IndexAdd {
  char* table;
  int64_t rows;
  int64_t width;
  const char* values;
  int64_t value_stride;
  Ints index;
  int64_t count;
  Dtype dtype;
};

struct IndexAddPlan {
  std::vector<IndexAdd> groups;
};

}  // namespace embmods
