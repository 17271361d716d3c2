// The operator `sum_routes`: the backward of routes as tracers see it, and its own backward.
#include "copy/routes.h"
#include "runtime/checks.h"

namespace embmods {
namespace {

Routing check_routes(TensorList inputs, SymIntArrayRef routes, SymIntArrayRef sizes,
                     IntArrayRef ranks, IntArrayRef dtypes) {
  TORCH_CHECK_VALUE(!inputs.empty(), "inputs is empty, expected at least one tensor");
  Arguments arguments;
  for (int64_t i = 0; i < length(inputs); ++i) {
    arguments.check(inputs[i], {"inputs", i});
    TORCH_CHECK_VALUE(inputs[i].dim() > 0, Name("inputs", i), " has 0 dimensions, expected more");
  }
  check_count(length(dtypes), "dtypes", length(ranks), "ranks");
  check_parts(ranks, "ranks", length(sizes), "sizes");
  for (int64_t i = 0; i < length(sizes); ++i) check_size(sizes[i], {"sizes", i});
  Routing routing{arguments.device(), {}, routes.vec()};
  for (int64_t o = 0, first = 0; o < length(ranks); first += ranks[o++]) {
    TORCH_CHECK_VALUE(in_range(dtypes[o], c10::NumScalarTypes), Name("dtypes", o), " is ",
                      dtypes[o], ", expected the number of a dtype");
    const auto dtype = static_cast<ScalarType>(dtypes[o]);
    routing.outputs.push_back({c10::SymDimVector(sizes.slice(first, ranks[o])), dtype, dtype});
  }
  for (int64_t at = 0; at < length(routes);) {
    const Route<SymInt> route{&routes[at]};
    const Name name("routes", at);
    TORCH_CHECK_INDEX(at + 2 <= length(routes) && in_range(route.input(), length(inputs)) &&
                          in_range(route.output(), length(ranks)),
                      "the route at ", name, " does not name an input and an output");
    const SymIntArrayRef from = inputs[route.input()].sym_sizes();
    const SymIntArrayRef to = routing.outputs[route.output()].shape;
    at += route.entries(length(from));
    TORCH_CHECK_VALUE(from.size() == to.size() && at <= length(routes), "the route at ", name,
                      " does not have the rank of both its input and its output");
    for (int64_t d = 0; d < length(from); ++d) {
      const auto inside = [&](const SymInt& start, const SymInt& limit) {
        return at_most(0, start) && at_most(start, limit) && at_most(route.size(d), limit - start);
      };
      TORCH_CHECK_INDEX(at_most(0, route.size(d)) && inside(route.input_start(d), from[d]) &&
                            inside(route.output_start(d), to[d]),
                        "the route at ", name, " leaves ", from, " or ", to, " in dimension ", d);
    }
  }
  return routing;
}

// Where routes take all rows of matrices to the same rows, lists their numbers but the batch size.
bool list_columns(TensorList inputs, SymIntArrayRef routes, SymIntArrayRef sizes, IntArrayRef ranks,
                  std::vector<int64_t>& columns) {
  constexpr int64_t kEntries = Route<SymInt>::entries(2);
  const auto is_matrix = [](int64_t rank) { return rank == 2; };
  if (inputs.empty() || !is_plain_on_cpu(inputs[0]) || inputs[0].dim() != 2 ||
      !std::all_of(ranks.begin(), ranks.end(), is_matrix) || sizes.size() != 2 * ranks.size() ||
      routes.size() % kEntries != 0) {
    return false;
  }
  const int64_t batch = inputs[0].sizes()[0];
  const auto plain_sizes = c10::asIntArrayRefSlowOpt(sizes),
             plain_routes = c10::asIntArrayRefSlowOpt(routes);
  if (!plain_sizes || !plain_routes) return false;
  const IntArrayRef shapes = *plain_sizes, flat = *plain_routes;
  columns.reserve(ranks.size() + flat.size());
  bool whole = true;
  for (size_t at = 0; at < shapes.size(); at += 2) {
    whole &= shapes[at] == batch;
    columns.push_back(shapes[at + 1]);
  }
  for (size_t at = 0; at < flat.size(); at += kEntries) {
    const Route<int64_t> r{&flat[at]};
    whole &= r.input_start(0) == 0 && r.output_start(0) == 0 && r.size(0) == batch;
    columns.insert(columns.end(),
                   {r.input(), r.output(), r.input_start(1), r.output_start(1), r.size(1)});
  }
  return whole;
}

Routes given_routes(TensorList inputs, SymIntArrayRef routes, SymIntArrayRef sizes,
                    IntArrayRef ranks, IntArrayRef dtypes) {
  std::vector<int64_t> columns;
  const bool keeps_rows = list_columns(inputs, routes, sizes, ranks, columns);
  return Routes(
      inputs,
      Settings(reinterpret_cast<const void*>(given_routes), keeps_rows, columns, ranks, dtypes),
      [&] {
        Routing routing = check_routes(inputs, routes, sizes, ranks, dtypes);
        routing.keeps_rows = keeps_rows;
        for (const auto& output : routing.outputs) routing.keeps_rows &= is_float(output.dtype);
        return routing;
      });
}

Tensors sum_routes_kernel(TensorList inputs, SymIntArrayRef routes, SymIntArrayRef sizes,
                          IntArrayRef ranks, IntArrayRef dtypes) {
  return given_routes(inputs, routes, sizes, ranks, dtypes).sum();
}

Tensors sum_routes_autograd(TensorList inputs, SymIntArrayRef routes, SymIntArrayRef sizes,
                            IntArrayRef ranks, IntArrayRef dtypes) {
  Tensors outputs = sum_routes_op.below_autograd(inputs, routes, sizes, ranks, dtypes);
  if (needs_gradient(inputs)) {
    record_routes("SumRoutesBackward", inputs, outputs,
                  given_routes(inputs, routes, sizes, ranks, dtypes).prepared);
  }
  return outputs;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  define(m,
         "sum_routes(Tensor[] inputs, SymInt[] routes, SymInt[] sizes, int[] ranks, int[] dtypes) "
         "-> Tensor[]",
         sum_routes_kernel, sum_routes_autograd);
}

}  // namespace embmods
