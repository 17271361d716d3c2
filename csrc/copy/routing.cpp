// Runs routes on the copy engine.
#include "copy/routing.h"

#include "runtime/checks.h"
#include "runtime/output.h"

namespace embmods {
namespace {

using Box = Route<int64_t>;

// On a real device no size is symbolic.
Box concrete(Route<SymInt> route, int64_t rank) {
  return {c10::asIntArrayRefUnchecked(SymIntArrayRef(route.first, route.entries(rank))).data()};
}

// The inputs as kernels read them. One that they cannot convert is first cast by torch, once.
class Sources {
 public:
  explicit Sources(TensorList inputs) : inputs_(inputs) {
    windows_.reserve(inputs.size());
    for (const Tensor& input : inputs) windows_.push_back(Window::reading(input));
  }

  Window as(int64_t input, ScalarType dtype) {
    if (kernels_convert(windows_[input].dtype, dtype)) return windows_[input];
    const Tensor& original = inputs_[input];
    Tensor& cast = casts_[{original.unsafeGetTensorImpl(), dtype}];
    if (!cast.defined())
      cast = (at::isComplexType(dtype) ? original : at::real(original)).to(dtype);
    return Window::reading(cast);
  }

 private:
  TensorList inputs_;
  c10::SmallVector<Window, 8> windows_;
  std::map<std::pair<const void*, ScalarType>, Tensor> casts_;
};

// Cuts one output into cells that the same boxes cover, one dimension after the other.
class CellSweep {
 public:
  CellSweep(CopyPlanner& planner, Sources& sources, const Tensor& output)
      : planner_(planner),
        sources_(sources),
        target_(Window::writing(output)),
        shape_(output.sizes()),
        start_(shape_.size()),
        size_(shape_.size()) {}

  // `boxes` cover the current cell in the dimensions before `dim`, and are in route order.
  void sweep(int64_t dim, const std::vector<Box>& boxes) {
    if (dim == length(shape_)) return add_cell(boxes);
    const auto whole = [&](Box box) { return box.size(dim) == shape_[dim]; };
    if (std::all_of(boxes.begin(), boxes.end(), whole)) {
      start_[dim] = 0;
      size_[dim] = shape_[dim];
      return sweep(dim + 1, boxes);
    }
    std::vector<std::pair<int64_t, const int64_t*>> arrivals;
    arrivals.reserve(boxes.size());
    for (Box box : boxes) arrivals.emplace_back(box.output_start(dim), box.first);
    std::sort(arrivals.begin(), arrivals.end());
    const auto end_of = [&](Box box) { return box.output_start(dim) + box.size(dim); };
    std::vector<Box> active;
    auto next = arrivals.begin();
    for (int64_t start = 0, end; start < shape_[dim]; start = end) {
      std::erase_if(active, [&](Box box) { return end_of(box) <= start; });
      for (; next != arrivals.end() && next->first == start; ++next) {
        const auto earlier = [](Box box, const int64_t* first) { return box.first < first; };
        active.insert(std::lower_bound(active.begin(), active.end(), next->second, earlier),
                      Box{next->second});
      }
      end = next == arrivals.end() ? shape_[dim] : next->first;
      for (Box box : active) end = std::min(end, end_of(box));
      start_[dim] = start;
      size_[dim] = end - start;
      sweep(dim + 1, active);
    }
  }

 private:
  void add_cell(const std::vector<Box>& boxes) {
    Window target = target_;
    for (int64_t d = 0; d < length(shape_); ++d) target.advance(d, start_[d]);
    terms_.clear();
    for (Box box : boxes) {
      Window term = sources_.as(box.input(), target.dtype);
      for (int64_t d = 0; d < length(shape_); ++d) {
        term.advance(d, box.input_start(d) + start_[d] - box.output_start(d));
      }
      terms_.push_back(term);
    }
    planner_.add(target, terms_, size_);
  }

  CopyPlanner& planner_;
  Sources& sources_;
  Window target_;
  IntArrayRef shape_;
  at::DimVector start_, size_;
  c10::SmallVector<Window, 4> terms_;
};

// Allocates each output in the dtype that `working_dtype` picks, fills it, and casts if need be.
template <class WorkingDtype, class Fill>
Tensors produce(const Routing& routing, WorkingDtype working_dtype, Fill fill) {
  Tensors outputs;
  outputs.reserve(routing.outputs.size());
  const bool shapes_only = routing.device.is_meta();
  for (const auto& output : routing.outputs) {
    const ScalarType working = working_dtype(output);
    outputs.push_back(
        new_output(output.shape, shapes_only ? output.dtype : working, routing.device));
  }
  if (shapes_only) return outputs;
  fill(outputs);
  for (size_t o = 0; o < outputs.size(); ++o) {
    const ScalarType dtype = routing.outputs[o].dtype;
    if (outputs[o].scalar_type() != dtype) outputs[o] = outputs[o].to(dtype);
  }
  return outputs;
}

int64_t likely_segments(const Routing& routing) {
  return length(routing.routes) / Box::entries(2) + 1;
}

}  // namespace

void move_routes(TensorList inputs, const Routing& routing, TensorList outputs) {
  CopyPlanner planner(routing.device, likely_segments(routing));
  Sources sources(inputs);
  c10::SmallVector<Window, 8> targets;
  for (const Tensor& output : outputs) targets.push_back(Window::writing(output));
  at::DimVector shape;
  routing.for_each([&](Route<SymInt> route, int64_t rank) {
    const Box box = concrete(route, rank);
    shape.resize(rank);
    for (int64_t d = 0; d < rank; ++d) {
      shape[d] = box.size(d);
      if (shape[d] == 0) return;
    }
    Window target = targets[box.output()];
    Window source = sources.as(box.input(), routing.outputs[box.output()].promoted);
    for (int64_t d = 0; d < rank; ++d) {
      target.advance(d, box.output_start(d));
      source.advance(d, box.input_start(d));
    }
    planner.add(target, source, shape);
  });
  TORCH_CHECK(planner.run());
}

Tensors move_routes(TensorList inputs, const Routing& routing) {
  return produce(
      routing,
      [](const auto& o) { return kernels_convert(o.promoted, o.dtype) ? o.dtype : o.promoted; },
      [&](const Tensors& outputs) { move_routes(inputs, routing, outputs); });
}

Tensors sum_routes(TensorList inputs, const Routing& routing) {
  const auto fill = [&](const Tensors& outputs) {
    std::vector<std::vector<Box>> boxes(outputs.size());
    routing.for_each([&](Route<SymInt> route, int64_t rank) {
      const Box box = concrete(route, rank);
      for (int64_t d = 0; d < rank; ++d) {
        if (box.size(d) == 0) return;
      }
      boxes[box.output()].push_back(box);
    });
    Tensors dense;
    dense.reserve(inputs.size());
    for (const Tensor& input : inputs) dense.push_back(with_dense_rows(input, input.dim() - 1));
    CopyPlanner planner(routing.device, likely_segments(routing));
    Sources sources(dense);
    for (size_t o = 0; o < outputs.size(); ++o) {
      if (outputs[o].numel() > 0) CellSweep(planner, sources, outputs[o]).sweep(0, boxes[o]);
    }
    TORCH_CHECK(planner.run());
  };
  return produce(routing, [](const auto& output) { return summable(output.dtype); }, fill);
}

}  // namespace embmods
