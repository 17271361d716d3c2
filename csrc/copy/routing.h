// Routes: boxes that go from inputs to outputs. Permuting, regrouping and slicing only write
// routes, and their backward is the same routes reversed.
#pragma once

#include "copy/planner.h"
#include "runtime/torch.h"

namespace embmods {

// One route inside a flat list: its input and its output, then three numbers for each dimension.
template <class Int>
struct Route {
  static constexpr int64_t entries(int64_t rank) { return 2 + 3 * rank; }
  static constexpr int64_t size_entry(int64_t dim) { return 4 + 3 * dim; }

  static int64_t number(int64_t entry) { return entry; }
  static int64_t number(const SymInt& entry) { return entry.expect_int(); }

  int64_t input() const { return number(first[0]); }
  int64_t output() const { return number(first[1]); }
  const Int& input_start(int64_t dim) const { return first[2 + 3 * dim]; }
  const Int& output_start(int64_t dim) const { return first[3 + 3 * dim]; }
  const Int& size(int64_t dim) const { return first[size_entry(dim)]; }

  const Int* first;
};

struct Routing {
  struct Output {
    c10::SymDimVector shape;
    ScalarType dtype;
    // The dtype that values pass through on their way, as in torch.cat(...).to(dtype).
    ScalarType promoted;
  };

  [[gnu::flatten]] void begin_route(int64_t input, int64_t output) {
    routes.emplace_back(input);
    routes.emplace_back(output);
  }

  [[gnu::flatten]] void add_dimension(const SymInt& input_start, const SymInt& output_start,
                                      const SymInt& size) {
    routes.push_back(input_start);
    routes.push_back(output_start);
    routes.push_back(size);
  }

  [[gnu::flatten]] void add_columns(int64_t input, int64_t output, const SymInt& batch,
                                    int64_t input_start, int64_t output_start, int64_t width) {
    begin_route(input, output);
    add_dimension(0, 0, batch);
    add_dimension(input_start, output_start, width);
  }

  // Calls body(route, rank) for each route.
  template <class Body>
  void for_each(Body&& body) const {
    for (const SymInt* at = routes.data(); at != routes.data() + routes.size();) {
      const Route<SymInt> route{at};
      const int64_t rank = length(outputs[route.output()].shape);
      body(route, rank);
      at += route.entries(rank);
    }
  }

  // For routes that keep rows.
  Routing with_batch(const SymInt& batch) const {
    Routing result = *this;
    for (Output& output : result.outputs) output.shape[0] = batch;
    for (size_t at = 0; at < routes.size(); at += Route<SymInt>::entries(2)) {
      result.routes[at + Route<SymInt>::size_entry(0)] = batch;
    }
    return result;
  }

  at::Device device = at::kCPU;
  c10::SmallVector<Output, 2> outputs;
  std::vector<SymInt> routes;
  // Whether all are matrices and, at any batch size, each route takes all rows to the same rows.
  bool keeps_rows = false;
};

// For routes that cover each element of the outputs once. The second form fills given tensors.
Tensors move_routes(TensorList inputs, const Routing& routing);
void move_routes(TensorList inputs, const Routing& routing, TensorList outputs);

// For any routes: an element that none reaches is zero, and one that several reach is their sum.
Tensors sum_routes(TensorList inputs, const Routing& routing);

}  // namespace embmods
