// Slicing many tensors into one concatenation, which may be a window of the caller's.
#include "copy/slice.h"

#include "copy/overlap.h"
#include "runtime/operator.h"

namespace embmods {
namespace {

// Where a bound of a Python slice falls in a dimension. Open ends need no guard on a symbolic size.
template <class Size>
Size position(int64_t bound, const Size& size) {
  if (bound == 0 || bound <= -kMaxSize) return 0;
  if (bound >= kMaxSize) return size;
  if (bound < 0) return size <= -bound ? Size(0) : size + bound;
  return size < bound ? size : Size(bound);
}

// The start and the length of a slice.
template <class Size>
std::pair<SymInt, SymInt> span(int64_t start, int64_t end, const Size& size) {
  const Size first = position(start, size), count = position(end, size) - first;
  return {first, count < 0 ? Size(0) : count};
}

Tensor slice_scatter(TensorList inputs, IntArrayRef starts, IntArrayRef ends,
                     IntArrayRef num_bounds, int64_t dim) {
  return std::move(routes_by<route_slices>(inputs, starts, ends, num_bounds, dim).move()[0]);
}

Tensor slice_scatter_autograd(TensorList inputs, IntArrayRef starts, IntArrayRef ends,
                              IntArrayRef num_bounds, int64_t dim) {
  static const Operator<decltype(slice_scatter)> op("embmods::slice_scatter");
  Tensor output = op.below_autograd(inputs, starts, ends, num_bounds, dim);
  if (needs_gradient(inputs)) {
    record_routes("SliceScatterBackward", inputs, output,
                  routes_by<route_slices>(inputs, starts, ends, num_bounds, dim).prepared);
  }
  return output;
}

void slice_scatter_out(TensorList inputs, IntArrayRef starts, IntArrayRef ends,
                       IntArrayRef num_bounds, int64_t dim, const Tensor& out) {
  const Routing routing = route_slices(inputs, starts, ends, num_bounds, dim);
  const auto& result = routing.outputs[0];
  Arguments arguments;
  arguments.check(inputs[0], {"inputs", 0});
  arguments.check(out, "out");
  TORCH_CHECK_VALUE(same_shape(out.sym_sizes(), result.shape), "out has shape ", out.sym_sizes(),
                    ", expected ", SymIntArrayRef(result.shape));
  TORCH_CHECK_TYPE(out.scalar_type() == result.dtype, "out is ", spelled(out.scalar_type()),
                   ", expected ", spelled(result.dtype));
  if (out.is_meta()) return;
  TORCH_CHECK_VALUE(!may_overlap_itself(out), "out has shape ", out.sizes(), " and strides ",
                    out.strides(), ", expected no two of its elements to overlap in memory");
  for (int64_t i = 0; i < length(inputs); ++i) {
    TORCH_CHECK_VALUE(!may_overlap(out, inputs[i]), "out may share memory with ", Name("inputs", i),
                      ", expected them not to overlap");
  }
  out.unsafeGetTensorImpl()->bump_version();
  move_routes(inputs, routing, out);
}

const Operator<decltype(slice_scatter_out)> out_op("embmods::slice_scatter_out");

// PyTorch's own handling of lazily conjugated or negated views fails on an `out` that is one.
void slice_scatter_out_of_views(TensorList inputs, IntArrayRef starts, IntArrayRef ends,
                                IntArrayRef num_bounds, int64_t dim, const Tensor& out) {
  TORCH_CHECK_VALUE(!out.is_conj() && !out.is_neg(),
                    "out is a conjugated or negated view, expected an ordinary tensor");
  Tensors resolved;
  for (const Tensor& input : inputs) {
    resolved.push_back(input.defined() ? input.resolve_conj().resolve_neg() : input);
  }
  out_op(resolved, starts, ends, num_bounds, dim, out);
}

void slice_scatter_out_autograd(TensorList inputs, IntArrayRef starts, IntArrayRef ends,
                                IntArrayRef num_bounds, int64_t dim, const Tensor& out) {
  for (int64_t i = 0; i <= length(inputs); ++i) {
    const bool is_out = i == length(inputs);
    TORCH_CHECK_VALUE(!needs_gradient(is_out ? out : inputs[i]),
                      is_out ? Name("out") : Name("inputs", i),
                      " requires a gradient, which out= cannot give: leave out unset, or call "
                      "under torch.no_grad()");
  }
  out_op.below_autograd(inputs, starts, ends, num_bounds, dim, out);
}

}  // namespace

SliceRouter::SliceRouter(Arguments& arguments, TensorList inputs, IntArrayRef starts,
                         IntArrayRef ends, IntArrayRef num_bounds)
    : inputs_(inputs), starts_(starts), ends_(ends), num_bounds_(num_bounds) {
  check_count(length(inputs), "inputs", length(num_bounds), "starts");
  check_count(length(ends), "ends", length(starts), "starts");
  int64_t total = 0, entries = 0;
  for (int64_t i = 0; i < length(inputs); ++i) {
    arguments.check(inputs[i], {"inputs", i});
    const int64_t rank = inputs[i].dim();
    TORCH_CHECK_INDEX(num_bounds[i] >= -rank && num_bounds[i] <= rank, Name("starts", i), " has ",
                      num_bounds[i], " bounds, expected at most ", rank, ", the rank of ",
                      Name("inputs", i));
    total += std::abs(num_bounds[i]);
    entries += Route<SymInt>::entries(rank);
  }
  TORCH_CHECK_VALUE(total == length(starts), "starts has ", starts.size(), " entries, expected ",
                    total, ", the sum of num_bounds");
  routing.device = arguments.device();
  routing.keeps_rows = true;
  routing.routes.reserve(entries);
}

void SliceRouter::concatenate(int64_t count, int64_t dim) {
  TORCH_CHECK_VALUE(count > 0, "inputs is empty, expected at least one tensor to concatenate");
  const int64_t rank = inputs_[next_input_].dim();
  dim = checked_dim(dim, "dim", rank);
  routing.keeps_rows &= rank == 2 && dim == 1;
  c10::SymDimVector shape, piece(rank);
  ScalarType dtype = ScalarType::Undefined;
  for (const int64_t end = next_input_ + count; next_input_ < end; ++next_input_) {
    const Tensor& input = inputs_[next_input_];
    const Name name("inputs", next_input_);
    check_rank(input, name, rank);
    const SymIntArrayRef sizes = input.sym_sizes();
    const int64_t bounds = std::abs(num_bounds_[next_input_]);
    const int64_t first_bounded = num_bounds_[next_input_] < 0 ? rank - bounds : 0;
    routing.begin_route(next_input_, length(routing.outputs));
    for (int64_t d = 0; d < rank; ++d) {
      SymInt start = 0;
      piece[d] = sizes[d];
      if (in_range(d - first_bounded, bounds)) {
        const int64_t from = starts_[next_bound_], to = ends_[next_bound_++];
        routing.keeps_rows &= d > 0 || (from == 0 && to >= kMaxSize);
        std::tie(start, piece[d]) = are_plain(sizes[d])
                                        ? span(from, to, sizes[d].as_int_unchecked())
                                        : span(from, to, sizes[d]);
      }
      routing.add_dimension(start, d == dim && !shape.empty() ? shape[dim] : 0, piece[d]);
    }
    extend_concatenation(shape, piece, dim, "the slice of ", name);
    dtype = promoted(dtype, input.scalar_type());
  }
  routing.outputs.push_back({std::move(shape), dtype, dtype});
}

Routing route_slices(TensorList inputs, IntArrayRef starts, IntArrayRef ends,
                     IntArrayRef num_bounds, int64_t dim) {
  Arguments arguments;
  SliceRouter router(arguments, inputs, starts, ends, num_bounds);
  router.concatenate(length(inputs), dim);
  return std::move(router.routing);
}

void extend_concatenation(c10::SymDimVector& shape, SymIntArrayRef piece, int64_t dim,
                          const char* what, Name name) {
  if (shape.empty()) return shape.assign(piece.begin(), piece.end());
  TORCH_CHECK_VALUE(piece.size() == shape.size(), what, name, " has ", piece.size(),
                    " dimensions, expected ", shape.size());
  for (int64_t d = 0; d < length(shape); ++d) {
    TORCH_CHECK_VALUE(d == dim || same_size(piece[d], shape[d]), what, name, " has size ", piece[d],
                      " in dimension ", d, ", expected ", shape[d], ", as the first has");
  }
  add_size(shape[dim], piece[dim], "the size of the result");
}

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  define(m,
         "slice_scatter(Tensor[] inputs, int[] starts, int[] ends, int[] num_bounds, int dim) "
         "-> Tensor",
         slice_scatter, slice_scatter_autograd);
  define(m,
         "slice_scatter_out(Tensor[] inputs, int[] starts, int[] ends, int[] num_bounds, int dim, "
         "Tensor(a!) out) -> ()",
         slice_scatter_out, slice_scatter_out_autograd);
  for (c10::DispatchKey key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    m.impl("slice_scatter_out", torch::dispatch(key, slice_scatter_out_of_views));
  }
}

}  // namespace embmods
