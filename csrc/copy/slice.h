#pragma once

#include "copy/routes.h"
#include "runtime/checks.h"

namespace embmods {

// Reads the slices of a call in order, and routes each run of them into one concatenation.
// A negative num_bounds[i] puts the bounds of input i on its last dimensions, as x[..., a:b] does.
class SliceRouter {
 public:
  SliceRouter(Arguments& arguments, TensorList inputs, IntArrayRef starts, IntArrayRef ends,
              IntArrayRef num_bounds);

  // Adds an output: the next `count` slices, concatenated along `dim`.
  void concatenate(int64_t count, int64_t dim);

  Routing routing;

 private:
  TensorList inputs_;
  IntArrayRef starts_, ends_, num_bounds_;
  int64_t next_input_ = 0;
  int64_t next_bound_ = 0;
};

// Routes all the slices into one concatenation.
Routing route_slices(TensorList inputs, IntArrayRef starts, IntArrayRef ends,
                     IntArrayRef num_bounds, int64_t dim);

// Adds one more piece to `shape`, the shape of a concatenation so far; empty before the first.
void extend_concatenation(c10::SymDimVector& shape, SymIntArrayRef piece, int64_t dim,
                          const char* what, Name name);

}  // namespace embmods
