// What a row program is made from: the stretches of one output, with where each comes from.
#pragma once

#include "copy/row_plan.h"
#include "runtime/torch.h"

namespace embmods {

struct Place {
  int32_t matrix, offset;  // In bytes.
  auto operator<=>(const Place&) const = default;
};

constexpr Place kZeros{0, 0};

// Neighbouring columns of an output that come from neighbouring columns.
struct Piece {
  struct Kind {
    Dtype to, from;
    int32_t num_terms;
    bool operator==(const Kind&) const = default;
  };

  int32_t target_at(int32_t i) const { return target + i * size_of(kind.to); }
  Place term_at(int32_t t, int32_t i) const {
    if (terms[t] == kZeros) return kZeros;
    return {terms[t].matrix, static_cast<int32_t>(terms[t].offset + i * size_of(kind.from))};
  }

  Kind kind;
  int32_t target;  // In bytes.
  int32_t width;   // In elements of the kind.
  c10::SmallVector<Place, 2> terms;
};

// These two add the passes that write the last matrix of `row_bytes`. The first does so only where
// that is faster than the second.
bool add_shuffles(RowProgram& program, c10::ArrayRef<Piece> pieces, IntArrayRef row_bytes);
void add_moves(RowProgram& program, c10::ArrayRef<Piece> pieces, IntArrayRef row_bytes);

}  // namespace embmods
