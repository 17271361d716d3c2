// A few rows of a RowPlan's matrices, as a pass over them sees them.
#pragma once

#include "common/streaming.h"
#include "copy/row_plan.h"

namespace embmods {
namespace {

// Rows that share the reading of each move. Beyond the cache, long rows go faster one by one.
constexpr int64_t kRowsTogether = 4;

// A place, from some row on.
struct Run {
  char* data;
  int64_t stride;

  EMBMODS_SHARED Run at(int64_t offset) const { return {data + offset, stride}; }
  EMBMODS_SHARED char* operator[](int64_t row) const { return data + row * stride; }
  EMBMODS_SHARED void fetch(int64_t first, int64_t rows) const {
    for (int64_t r = 0; r < rows; ++r) {
      prefetch_run(reinterpret_cast<uintptr_t>(data) + (first + r) * stride, 1);
    }
  }
};

struct Tile {
  const int32_t* numbers;
  const Shuffle* shuffles;
  const Matrix* matrices;
  Run* sources;  // Room for where each stands in the current row.
  int64_t first, end;
  int64_t rows_ahead;  // Of what is fetched meanwhile; 0 for nothing.
  bool together;

  EMBMODS_SHARED Run start_of(int32_t matrix, int64_t row) const {
    return {matrices[matrix].data + row * matrices[matrix].row_stride, matrices[matrix].row_stride};
  }

  EMBMODS_SHARED void find_sources(const Pass& pass, int64_t row) const {
    for (int32_t s = pass.first_source; s <= pass.last_source; ++s) sources[s] = start_of(s, row);
  }
};

using Step = void (*)(const Pass& pass, const Tile& tile);

// `Rows::write<n>(pass, tile, row)` writes n rows.
template <class Rows>
[[gnu::flatten]] void write_tile(const Pass& given_pass, const Tile& given_tile) {
  // Copies, which the compiler need not read again after each write.
  const Pass pass = given_pass;
  const Tile tile = given_tile;
  int64_t row = tile.first;
  if constexpr (Rows::kGoTogether) {
    for (; tile.together && row + kRowsTogether <= tile.end; row += kRowsTogether) {
      Rows::template write<kRowsTogether>(pass, tile, row);
    }
  }
  for (; row < tile.end; ++row) Rows::template write<1>(pass, tile, row);
}

}  // namespace
}  // namespace embmods
