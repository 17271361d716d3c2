// Concatenations that are reshaped and concatenated again, written straight into the result.
#include "copy/slice.h"
#include "runtime/operator.h"
#include "runtime/output.h"

namespace embmods {
namespace {

enum class Reshape : int64_t { none, to_shape, flatten };

c10::SymDimVector reshaped(SymIntArrayRef inner, Reshape kind, SymIntArrayRef args, int64_t part) {
  if (kind == Reshape::none && args.empty()) return c10::SymDimVector(inner);
  if (kind == Reshape::flatten && args.size() == 2) {
    const int64_t first = checked_dim(args[0].expect_int(), "start_dim", length(inner));
    const int64_t last = checked_dim(args[1].expect_int(), "end_dim", length(inner));
    TORCH_CHECK_VALUE(first <= last, "start_dim is ", first, ", expected at most end_dim, ", last);
    c10::SymDimVector shape(inner.slice(0, first + 1));
    for (int64_t d = first + 1; d <= last; ++d) shape.back() *= inner[d];
    shape.append(inner.begin() + last + 1, inner.end());
    return shape;
  }
  TORCH_CHECK_VALUE(kind == Reshape::to_shape && !args.empty(), Name("reshape_kinds", part), " is ",
                    static_cast<int64_t>(kind), " with ", args.size(),
                    " arguments, expected 0 with none, 1 with a shape or 2 with two dimensions");
  // An entry of -1 is inferred, and one of -2 - k stands for size k of the inner concatenation.
  c10::SymDimVector shape(args);
  SymInt total = 1, known = 1;
  for (const SymInt& size : inner) total *= size;
  int64_t inferred = -1;
  for (int64_t d = 0; d < length(shape); ++d) {
    const int64_t entry = shape[d].maybe_as_int().value_or(0);
    if (entry == -1 && inferred < 0) {
      inferred = d;
      continue;
    }
    if (entry < -1) shape[d] = inner[checked_dim(-2 - entry, "a borrowed size", length(inner))];
    check_size(shape[d], {"the new shape", d});
    known = checked_product(known, shape[d]);
  }
  if (inferred >= 0 && at_most(1, known)) {
    shape[inferred] = total / known;
    known *= shape[inferred];
    inferred = -1;
  }
  TORCH_CHECK_VALUE(inferred < 0 && same_size(known, total), "part ", part, " has shape ", inner,
                    ", which cannot be reshaped to ", args);
  return shape;
}

// The routing's outputs are the inner concatenations, the parts of the result.
struct Nesting {
  Routing routing;
  c10::SymDimVector shape;
  ScalarType dtype = ScalarType::Undefined;
  int64_t dim = 0;
  std::vector<SymInt> part_lengths;
};

Nesting nest(TensorList inputs, IntArrayRef starts, IntArrayRef ends, IntArrayRef num_bounds,
             IntArrayRef part_sizes, IntArrayRef part_dims, IntArrayRef reshape_kinds,
             SymIntArrayRef reshape_args, IntArrayRef num_reshape_args, int64_t dim) {
  const int64_t parts = length(part_sizes);
  TORCH_CHECK_VALUE(parts > 0, "part_sizes is empty, expected at least one part");
  check_count(length(part_dims), "part_dims", parts, "part_sizes");
  check_count(length(reshape_kinds), "reshape_kinds", parts, "part_sizes");
  check_count(length(num_reshape_args), "num_reshape_args", parts, "part_sizes");
  check_parts(part_sizes, "part_sizes", length(inputs), "inputs");
  check_parts(num_reshape_args, "num_reshape_args", length(reshape_args), "reshape_args");
  Arguments arguments;
  SliceRouter router(arguments, inputs, starts, ends, num_bounds);
  Nesting nesting;
  for (int64_t p = 0, first_arg = 0; p < parts; first_arg += num_reshape_args[p++]) {
    router.concatenate(part_sizes[p], part_dims[p]);
    const auto& inner = router.routing.outputs.back();
    const auto piece = reshaped(inner.shape, static_cast<Reshape>(reshape_kinds[p]),
                                reshape_args.slice(first_arg, num_reshape_args[p]), p);
    if (p == 0) nesting.dim = checked_dim(dim, "dim", length(piece));
    extend_concatenation(nesting.shape, piece, nesting.dim, "", {"part", p});
    nesting.part_lengths.push_back(piece[nesting.dim]);
    nesting.dtype = promoted(nesting.dtype, inner.dtype);
  }
  nesting.routing = std::move(router.routing);
  return nesting;
}

Tensor fill(TensorList inputs, const Nesting& nesting) {
  const at::Device device = nesting.routing.device;
  Tensor result = new_output(nesting.shape, nesting.dtype, device);
  if (device.is_meta()) return result;
  const Tensors windows = result.split_with_sizes_symint(nesting.part_lengths, nesting.dim);
  Tensors parts;
  for (size_t p = 0; p < windows.size(); ++p) {
    const auto& inner = nesting.routing.outputs[p];
    const IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(SymIntArrayRef(inner.shape));
    const auto strides = at::detail::computeStride(windows[p].sizes(), windows[p].strides(), shape);
    parts.push_back(strides && kernels_convert(inner.dtype, nesting.dtype)
                        ? windows[p].as_strided(shape, *strides)
                        : new_output(inner.shape, inner.dtype, device));
  }
  move_routes(inputs, nesting.routing, parts);
  for (size_t p = 0; p < windows.size(); ++p) {
    if (!parts[p].is_alias_of(result)) windows[p].copy_(parts[p].view(windows[p].sizes()));
  }
  return result;
}

// Without reshapes or casts, concatenations along one dimension are one concatenation. Returns its
// routes, if so. What is not valid is left for `nest` to explain.
std::optional<Routes> as_one(TensorList inputs, IntArrayRef starts, IntArrayRef ends,
                             IntArrayRef num_bounds, IntArrayRef part_sizes, IntArrayRef part_dims,
                             IntArrayRef reshape_kinds, SymIntArrayRef reshape_args,
                             IntArrayRef num_reshape_args, int64_t dim) {
  const auto each_part_has = [&](IntArrayRef list, int64_t value) {
    return list.size() == part_sizes.size() &&
           std::count(list.begin(), list.end(), value) == length(list);
  };
  bool is_one = !inputs.empty() && reshape_args.empty() && each_part_has(part_dims, dim) &&
                each_part_has(reshape_kinds, 0) && each_part_has(num_reshape_args, 0);
  int64_t left = length(inputs);
  for (int64_t size : part_sizes) {
    is_one = is_one && size > 0 && size <= left;
    if (is_one) left -= size;
  }
  for (const Tensor& input : inputs) is_one = is_one && input.dtype() == inputs[0].dtype();
  if (!is_one || left != 0) return {};
  return routes_by<route_slices>(inputs, starts, ends, num_bounds, dim);
}

// Both kernels take the arguments of `nest`.
template <class... Settings>
struct Kernels {
  static Tensor forward(TensorList inputs, Settings... settings) {
    if (auto routes = as_one(inputs, settings...)) return std::move(routes->move()[0]);
    return fill(inputs, nest(inputs, settings...));
  }

  static Tensor autograd(TensorList inputs, Settings... settings) {
    static const Operator<decltype(forward)> op("embmods::slice_reshape_scatter");
    Tensor result = op.below_autograd(inputs, settings...);
    if (!needs_gradient(inputs)) return result;
    const char* const name = "SliceReshapeScatterBackward";
    if (const auto routes = as_one(inputs, settings...)) {
      record_routes(name, inputs, result, routes->prepared);
      return result;
    }
    Nesting nesting = nest(inputs, settings...);
    auto views = [parts = nesting.routing.outputs, lengths = nesting.part_lengths,
                  dim = nesting.dim](const Tensors& grads) {
      Tensors pieces = grads[0].split_with_sizes_symint(lengths, dim);
      for (size_t p = 0; p < pieces.size(); ++p)
        pieces[p] = pieces[p].reshape_symint(parts[p].shape);
      return pieces;
    };
    record_routes(name, inputs, result,
                  std::make_shared<PreparedRoutes>(PreparedRoutes{std::move(nesting.routing), {}}),
                  views);
    return result;
  }
};

template <class... Settings>
Kernels<Settings...> kernels_of(Nesting (*)(TensorList, Settings...));

}  // namespace

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  using Nested = decltype(kernels_of(nest));
  define(m,
         "slice_reshape_scatter(Tensor[] inputs, int[] starts, int[] ends, int[] num_bounds, "
         "int[] part_sizes, int[] part_dims, int[] reshape_kinds, SymInt[] reshape_args, "
         "int[] num_reshape_args, int dim) -> Tensor",
         Nested::forward, Nested::autograd);
}

}  // namespace embmods
