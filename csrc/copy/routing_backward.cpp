// The backward of routes: the same routes, reversed and summed.
#include "copy/routes.h"
#include "runtime/borrowed.h"
#include "runtime/checks.h"

namespace embmods {
namespace {

// Numbers the entries that are `chosen` from 0, and gives the others -1.
template <class Chosen>
std::vector<int64_t> number_those(size_t count, Chosen chosen) {
  std::vector<int64_t> numbers(count);
  for (size_t i = 0, next = 0; i < count; ++i) numbers[i] = chosen(i) ? next++ : -1;
  return numbers;
}

struct ReversedRoutes {
  std::shared_ptr<const PreparedRoutes> forward;
  GradientViews views;
  // The originals are the distinct inputs that take a gradient. They are not kept alive.
  std::vector<int64_t> original_of_input;  // -1 for none.
  std::vector<Routing::Output> originals;

  Routing reverse(IntArrayRef grad_number, IntArrayRef result_number) const {
    Routing reversed{forward->routing.device, {}, {}, forward->routing.keeps_rows};
    for (size_t i = 0; i < originals.size(); ++i) {
      if (result_number[i] >= 0) reversed.outputs.push_back(originals[i]);
    }
    reversed.routes.reserve(forward->routing.routes.size());
    forward->routing.for_each([&](Route<SymInt> route, int64_t rank) {
      const int64_t original = original_of_input[route.input()];
      if (original < 0 || result_number[original] < 0 || grad_number[route.output()] < 0) return;
      reversed.begin_route(grad_number[route.output()], result_number[original]);
      for (int64_t d = 0; d < rank; ++d) {
        reversed.add_dimension(route.output_start(d), route.input_start(d), route.size(d));
      }
    });
    return forward->program ? reversed.with_batch(originals[0].shape[0]) : reversed;
  }

  // Autograd sees to this, but a node can also be called by hand.
  bool have_right_shapes(TensorList grads, IntArrayRef grad_number) const {
    bool right = grad_number.size() == forward->routing.outputs.size();
    for (size_t o = 0; right && o < grad_number.size(); ++o) {
      if (grad_number[o] < 0) continue;
      const SymInt shape[] = {originals[0].shape[0], forward->routing.outputs[o].shape[1]};
      right = same_shape(grads[grad_number[o]].sym_sizes(), shape);
    }
    return right;
  }

  Tensors sum(Tensors grads, IntArrayRef grad_number, IntArrayRef result_number) const {
    const auto route = [&] { return reverse(grad_number, result_number); };
    if (forward->program && is_unwatched(grads) && have_right_shapes(grads, grad_number)) {
      for (Tensor& grad : grads) grad = with_dense_rows(grad, 1);
      return Routes(grads,
                    Settings(reinterpret_cast<const void*>(record_routes), forward->number,
                             original_of_input, grad_number, result_number),
                    route)
          .sum();
    }
    const Routing routing = route();
    std::vector<SymInt> sizes;
    std::vector<int64_t> ranks, dtypes;
    for (const Routing::Output& output : routing.outputs) {
      sizes.insert(sizes.end(), output.shape.begin(), output.shape.end());
      ranks.push_back(length(output.shape));
      dtypes.push_back(static_cast<int64_t>(output.dtype));
    }
    return sum_routes_op(grads, routing.routes, sizes, ranks, dtypes);
  }

  Tensors operator()(const BackwardCall& call) const {
    Tensors grads = views ? views(call.grads) : call.grads;
    const auto grad_number =
        number_those(grads.size(), [&](size_t o) { return grads[o].defined(); });
    const auto result_number =
        number_those(originals.size(), [&](size_t i) { return call.needed[i]; });
    std::erase_if(grads, [](const Tensor& grad) { return !grad.defined(); });
    Tensors sums = sum(std::move(grads), grad_number, result_number), results(originals.size());
    for (size_t i = 0; i < results.size(); ++i) {
      if (call.needed[i]) results[i] = std::move(sums[result_number[i]]);
    }
    return results;
  }
};

}  // namespace

void record_routes(const char* name, TensorList inputs, TensorList results,
                   std::shared_ptr<const PreparedRoutes> routes, GradientViews views) {
  ReversedRoutes backward{routes, std::move(views), {}, {}};
  std::vector<int64_t>& original_of_input = backward.original_of_input;
  original_of_input.reserve(inputs.size());
  BorrowedTensors distinct;
  ska::flat_hash_map<const void*, int64_t> numbers;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& input = inputs[i];
    if (repeats_previous(inputs, i)) {
      original_of_input.push_back(original_of_input.back());
    } else if (!input.requires_grad()) {
      original_of_input.push_back(-1);
    } else {
      const auto [entry, is_new] = numbers.emplace(input.unsafeGetTensorImpl(), length(distinct));
      original_of_input.push_back(entry->second);
      if (!is_new) continue;
      distinct.push_back(input);
      const ScalarType dtype = input.scalar_type();
      backward.originals.push_back({c10::SymDimVector(input.sym_sizes()), dtype, dtype});
    }
  }
  // As in plain PyTorch, a result made only of constants is a constant.
  Tensors variable = results.vec();
  if (!backward.views && std::count(original_of_input.begin(), original_of_input.end(), -1) > 0) {
    const Routing& routing = routes->routing;
    routing.for_each([&](Route<SymInt> route, int64_t) { variable[route.output()].reset(); });
    routing.for_each([&](Route<SymInt> route, int64_t) {
      if (original_of_input[route.input()] < 0) return;
      if (!variable[route.output()].defined()) variable[route.output()] = results[route.output()];
    });
  }
  record_backward(name, distinct, variable, {}, std::move(backward));
}

}  // namespace embmods
