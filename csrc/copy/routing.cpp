// Runs routes on the copy engine.
#include "copy/routing.h"

#include "copy/cells.h"
#include "runtime/checks.h"
#include "runtime/output.h"

namespace embmods {
namespace {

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

void sum_cells(CopyPlanner& planner, Sources& sources, const Tensor& output, const Boxes& boxes) {
  const Window whole = Window::writing(output);
  c10::SmallVector<Window, 4> terms;
  CellSweep(output.sizes(), [&](IntArrayRef start, IntArrayRef size, const Boxes& covering) {
    Window target = whole;
    for (int64_t d = 0; d < length(start); ++d) target.advance(d, start[d]);
    terms.clear();
    for (Box box : covering) {
      Window& term = terms.emplace_back(sources.as(box.input(), target.dtype));
      for (int64_t d = 0; d < length(start); ++d) {
        term.advance(d, box.input_start(d) + start[d] - box.output_start(d));
      }
    }
    planner.add(target, terms, size);
  }).sweep(boxes);
}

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
    const std::vector<Boxes> boxes = boxes_by_output(routing);
    Tensors dense;
    dense.reserve(inputs.size());
    for (const Tensor& input : inputs) dense.push_back(with_dense_rows(input, input.dim() - 1));
    CopyPlanner planner(routing.device, likely_segments(routing));
    Sources sources(dense);
    for (size_t o = 0; o < outputs.size(); ++o) {
      if (outputs[o].numel() > 0) sum_cells(planner, sources, outputs[o], boxes[o]);
    }
    TORCH_CHECK(planner.run());
  };
  return produce(routing, [](const auto& output) { return summable(output.dtype); }, fill);
}

}  // namespace embmods
