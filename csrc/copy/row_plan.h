// The copy engine's second plan, for the CPU: the same moves in every row of some matrices. Its
// program holds no address and no batch size, so one serves every call with the same settings.
#pragma once

#include <vector>

#include "copy/plan.h"

namespace embmods {

// The largest moves: of copies in bytes, and of casts and sums in elements.
constexpr int32_t kLargestCopy = 64, kLargestSum = 16;

// How many moves of a size there are to one fetch: those of about a cache line.
constexpr int32_t moves_per_fetch(int32_t bytes) {
  return bytes >= 64 ? 1 : bytes >= 4 ? 64 / bytes : 16;
}

// Moves of one kind and size into one output, from left to right. Each is the sum of its terms, as
// a Segment is. A move may write past its feature, since a later one writes there again.
struct Pass {
  Dtype to, from;  // Both `byte` for copies.
  int32_t size;    // A power of two.
  int32_t num_terms;
  int32_t output;
  int32_t first_source, last_source;
  // Where its numbers start. A place is a matrix and an offset in bytes. A move is the offset of
  // its target and then a place for each term. The fetches are those places in rising order.
  int32_t first_move, first_fetch;
};

struct RowProgram {
  std::vector<Pass> passes;
  std::vector<int32_t> numbers;
  int64_t row_bytes = 0;  // Of all outputs.
  int64_t num_moves = 0;  // Times their terms.
  int32_t num_sources = 0;
  int64_t num_pieces = 0;  // Stretches of columns that are moved as a whole.
};

// Matrix 0 stands for zeros. The sources follow, and then the outputs.
struct RowPlan {
  const RowProgram& program;
  int64_t rows;
  const Matrix* matrices;
};

}  // namespace embmods
