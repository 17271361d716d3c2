// The backward of routes: the operator `sum_routes`, which is also its own backward.
#include "copy/routing.h"
#include "runtime/checks.h"
#include "runtime/operator.h"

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

Tensors sum_routes_kernel(TensorList inputs, SymIntArrayRef routes, SymIntArrayRef sizes,
                          IntArrayRef ranks, IntArrayRef dtypes) {
  return sum_routes(inputs, check_routes(inputs, routes, sizes, ranks, dtypes));
}

const Operator<decltype(sum_routes_kernel)> sum_routes_op("embmods::sum_routes");

Tensors sum_routes_autograd(TensorList inputs, SymIntArrayRef routes, SymIntArrayRef sizes,
                            IntArrayRef ranks, IntArrayRef dtypes) {
  Tensors outputs = sum_routes_op.below_autograd(inputs, routes, sizes, ranks, dtypes);
  if (needs_gradient(inputs)) {
    record_routes("SumRoutesBackward", inputs, outputs,
                  check_routes(inputs, routes, sizes, ranks, dtypes));
  }
  return outputs;
}

// What backward needs to know of the inputs that take a gradient, without keeping them alive.
struct Originals {
  std::vector<int64_t> number_of_input;  // -1 for an input that takes no gradient.
  std::vector<c10::SymDimVector> shapes;
  std::vector<ScalarType> dtypes;
};

Tensors reverse_routes(const Routing& routing, const Originals& originals, const Tensors& grads,
                       const std::vector<bool>& needed) {
  Tensors present;
  std::vector<int64_t> grad_number, result_number, ranks, dtypes;
  for (const Tensor& grad : grads) {
    grad_number.push_back(grad.defined() ? length(present) : -1);
    if (grad.defined()) present.push_back(grad);
  }
  std::vector<SymInt> sizes;
  for (size_t i = 0; i < needed.size(); ++i) {
    result_number.push_back(needed[i] ? length(ranks) : -1);
    if (!needed[i]) continue;
    sizes.insert(sizes.end(), originals.shapes[i].begin(), originals.shapes[i].end());
    ranks.push_back(length(originals.shapes[i]));
    dtypes.push_back(static_cast<int64_t>(originals.dtypes[i]));
  }
  Routing reversed;
  reversed.routes.reserve(routing.routes.size());
  routing.for_each([&](Route<SymInt> route, int64_t rank) {
    const int64_t original = originals.number_of_input[route.input()];
    if (original < 0 || !needed[original] || grad_number[route.output()] < 0) return;
    reversed.begin_route(grad_number[route.output()], result_number[original]);
    for (int64_t d = 0; d < rank; ++d) {
      reversed.add_dimension(route.output_start(d), route.input_start(d), route.size(d));
    }
  });
  Tensors sums = sum_routes_op(present, reversed.routes, sizes, ranks, dtypes);
  Tensors results(needed.size());
  for (size_t i = 0; i < needed.size(); ++i) {
    if (needed[i]) results[i] = std::move(sums[result_number[i]]);
  }
  return results;
}

}  // namespace

void record_routes(const char* name, TensorList inputs, TensorList results, Routing routing,
                   GradientViews views) {
  Tensors distinct;
  Originals originals;
  ska::flat_hash_map<const void*, int64_t> numbers;
  for (const Tensor& input : inputs) {
    if (!input.requires_grad()) {
      originals.number_of_input.push_back(-1);
      continue;
    }
    const auto [entry, is_new] = numbers.emplace(input.unsafeGetTensorImpl(), length(distinct));
    originals.number_of_input.push_back(entry->second);
    if (!is_new) continue;
    distinct.push_back(input);
    originals.shapes.emplace_back(input.sym_sizes());
    originals.dtypes.push_back(input.scalar_type());
  }
  // As in plain PyTorch, a result made only of constants is a constant.
  Tensors variable = results.vec();
  if (!views) {
    routing.for_each([&](Route<SymInt> route, int64_t) { variable[route.output()].reset(); });
    routing.for_each([&](Route<SymInt> route, int64_t) {
      if (originals.number_of_input[route.input()] < 0) return;
      if (!variable[route.output()].defined()) variable[route.output()] = results[route.output()];
    });
  }
  record_backward(name, distinct, variable, {},
                  [routing = std::move(routing), originals = std::move(originals),
                   views = std::move(views)](const BackwardCall& call) {
                    return reverse_routes(routing, originals,
                                          views ? views(call.grads) : call.grads, call.needed);
                  });
}

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  define(m,
         "sum_routes(Tensor[] inputs, SymInt[] routes, SymInt[] sizes, int[] ranks, int[] dtypes) "
         "-> Tensor[]",
         sum_routes_kernel, sum_routes_autograd);
}

}  // namespace embmods
