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
  int32_t size;    // A power of two, or kShuffled.
  int32_t num_terms;
  int32_t output;
  int32_t first_source, last_source;
  // Among the numbers, a move is the offset of its target and then a matrix and an offset for each
  // term. After the moves come such pairs in rising order, to fetch ahead.
  int32_t first_move, end_of_moves;
};

// With AVX-512, a pass of this size has shuffles for moves.
constexpr int32_t kShuffled = 0;

// Reads one vector of a source, and fills some lanes of a few vectors of the output from it.
struct alignas(64) Shuffle {
  static constexpr int32_t kVectors = 4, kLanes = 32;

  uint16_t lanes[kVectors][kLanes];  // For each lane, the one of the source that it takes.
  uint32_t chosen[kVectors];
  int32_t matrix, offset;
  bool is_last;  // The vectors are full, and go to `targets`.
  int32_t targets[kVectors];
};

struct RowProgram {
  std::vector<Pass> passes;
  std::vector<int32_t> numbers;
  std::vector<Shuffle> shuffles;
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
