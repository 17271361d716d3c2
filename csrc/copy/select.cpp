// Selecting rows from many tensors, and the transpose of that: `grouped_index_add`.
#include "copy/select.h"

#include "runtime/borrowed.h"
#include "runtime/launch.h"
#include "runtime/output.h"

namespace embmods {
namespace {

at::Device check_groups(TensorList inputs, const char* name, TensorList indices) {
  check_count(length(indices), "indices", length(inputs), name);
  Arguments arguments;
  for (int64_t g = 0; g < length(inputs); ++g) {
    arguments.check(inputs[g], {name, g});
    TORCH_CHECK_VALUE(inputs[g].dim() > 0, Name(name, g), " has 0 dimensions, expected 1 or more");
    arguments.check_int_list(indices[g], {"indices", g});
  }
  return arguments.device();
}

[[noreturn]] void explain_bad_indices(TensorList tables, TensorList indices) {
  for (int64_t g = 0; g < length(tables); ++g) {
    explain_bad_index(as_ints(indices[g]), 0, indices[g].numel(), tables[g].size(0), {"indices", g},
                      g);
  }
  fail_on_changed_data();
}

Tensor new_rows_like(const Tensor& input, const SymInt& rows, ScalarType dtype, at::Device device) {
  c10::SymDimVector shape(input.sym_sizes());
  shape[0] = rows;
  return new_output(shape, dtype, device);
}

Tensors select(TensorList inputs, TensorList indices) {
  const at::Device device = check_groups(inputs, "inputs", indices);
  Tensors outputs;
  outputs.reserve(inputs.size());
  for (size_t g = 0; g < inputs.size(); ++g) {
    outputs.push_back(
        new_rows_like(inputs[g], size_at(indices[g], 0), inputs[g].scalar_type(), device));
  }
  if (device.is_meta()) return outputs;
  CopyPlanner planner(device, length(inputs));
  for (size_t g = 0; g < inputs.size(); ++g) {
    planner.add_indexed(Window::writing(outputs[g]), Window::reading(inputs[g]), outputs[g].sizes(),
                        as_ints(indices[g]), inputs[g].sizes()[0]);
  }
  if (!planner.run()) explain_bad_indices(inputs, indices);
  return outputs;
}

Tensor select_cat(TensorList inputs, TensorList indices) {
  const at::Device device = check_groups(inputs, "inputs", indices);
  TORCH_CHECK_VALUE(!inputs.empty(), "inputs is empty, expected at least one tensor");
  const SymInt count = indices[0].sym_size(0);
  SymInt width = 0;
  ScalarType dtype = ScalarType::Undefined;
  for (int64_t g = 0; g < length(inputs); ++g) {
    check_rank(inputs[g], {"inputs", g}, 2);
    TORCH_CHECK_VALUE(same_size(size_at(indices[g], 0), count), Name("indices", g), " has length ",
                      indices[g].sym_size(0), ", expected ", count, ", as indices[0] has");
    add_size(width, size_at(inputs[g], 1), "the width of the result");
    dtype = promoted(dtype, inputs[g].scalar_type());
  }
  Tensor output = new_output({count, width}, dtype, device);
  if (device.is_meta()) return output;
  CopyPlanner planner(device, length(inputs));
  Window target = Window::writing(output);
  for (size_t g = 0; g < inputs.size(); ++g) {
    const IntArrayRef table = inputs[g].sizes();
    const Window source = kernels_convert(inputs[g].scalar_type(), dtype)
                              ? Window::reading(inputs[g])
                              : Window::reading(planner.keep(inputs[g].to(dtype)));
    planner.add_indexed(target, source, {output.sizes()[0], table[1]}, as_ints(indices[g]),
                        table[0]);
    if (target.data) target.advance(1, table[1]);
  }
  if (!planner.run()) explain_bad_indices(inputs, indices);
  return output;
}

Tensors index_add(TensorList values, TensorList indices, SymIntArrayRef num_rows) {
  const at::Device device = check_groups(values, "values", indices);
  check_count(length(num_rows), "num_rows", length(values), "values");
  Tensors tables, dense;
  tables.reserve(values.size());
  dense.reserve(values.size());
  IndexAddPlan plan;
  plan.groups.reserve(values.size());
  for (int64_t g = 0; g < length(values); ++g) {
    check_size(num_rows[g], {"num_rows", g});
    TORCH_CHECK_VALUE(same_size(values[g].sym_size(0), indices[g].sym_size(0)), Name("values", g),
                      " has ", values[g].sym_size(0), " rows, expected one for each of the ",
                      indices[g].sym_size(0), " indices");
    const ScalarType dtype = summable(values[g].scalar_type());
    const Tensor& table = tables.emplace_back(new_rows_like(values[g], num_rows[g], dtype, device));
    if (device.is_meta()) continue;
    const Tensor& rows = dense.emplace_back(
        with_dense_rows(dtype == values[g].scalar_type() ? values[g] : values[g].to(dtype), 1));
    plan.groups.push_back(plan_index_add(Window::writing(table).data, table.sizes()[0],
                                         c10::multiply_integers(table.sizes().slice(1)),
                                         Window::reading(rows).data, rows.strides()[0], dtype,
                                         as_ints(indices[g]), rows.sizes()[0]));
  }
  if (!device.is_meta() && !launch(plan, device)) explain_bad_indices(tables, indices);
  for (size_t g = 0; g < values.size(); ++g) {
    const ScalarType dtype = values[g].scalar_type();
    if (tables[g].scalar_type() != dtype) tables[g] = tables[g].to(dtype);
  }
  return tables;
}

// Runs `transpose(grads, indices, groups)` on the groups that have a gradient and want one.
template <class Transpose>
Tensors for_live_groups(const Tensors& grads, const BackwardCall& call, Transpose transpose) {
  BorrowedTensors live_grads, indices;
  std::vector<size_t> groups;
  for (size_t g = 0; g < grads.size(); ++g) {
    if (!call.needed[g] || !grads[g].defined()) continue;
    live_grads.push_back(grads[g]);
    indices.push_back(call.saved[g]);
    groups.push_back(g);
  }
  Tensors results(grads.size());
  if (groups.empty()) return results;
  Tensors live_results = transpose(TensorList(live_grads), TensorList(indices), groups);
  for (size_t i = 0; i < groups.size(); ++i) results[groups[i]] = std::move(live_results[i]);
  return results;
}

Tensors select_backward(const Tensors& grads, const BackwardCall& call, SymIntArrayRef rows) {
  return for_live_groups(grads, call, [&](TensorList live_grads, TensorList indices, auto& groups) {
    std::vector<SymInt> num_rows;
    num_rows.reserve(groups.size());
    for (size_t g : groups) num_rows.push_back(rows[g]);
    return index_add_op(live_grads, indices, num_rows);
  });
}

std::vector<SymInt> sizes_along(TensorList tensors, int64_t dim) {
  std::vector<SymInt> sizes;
  sizes.reserve(tensors.size());
  for (const Tensor& tensor : tensors) sizes.push_back(tensor.sym_size(dim));
  return sizes;
}

// As in plain PyTorch, rows of a constant are constant.
Tensors variable_outputs(TensorList inputs, Tensors outputs) {
  for (size_t g = 0; g < inputs.size(); ++g) {
    if (!inputs[g].requires_grad()) outputs[g].reset();
  }
  return outputs;
}

Tensors select_autograd(TensorList inputs, TensorList indices) {
  Tensors outputs = select_op.below_autograd(inputs, indices);
  if (!needs_gradient(inputs)) return outputs;
  record_backward("GroupedIndexSelectBackward", inputs, variable_outputs(inputs, outputs), indices,
                  [rows = sizes_along(inputs, 0)](const BackwardCall& call) {
                    return select_backward(call.grads, call, rows);
                  });
  return outputs;
}

Tensor select_cat_autograd(TensorList inputs, TensorList indices) {
  static const Operator<decltype(select_cat)> op("embmods::grouped_index_select_cat");
  Tensor output = op.below_autograd(inputs, indices);
  if (!needs_gradient(inputs)) return output;
  record_backward(
      "GroupedIndexSelectCatBackward", inputs, output, indices,
      [rows = sizes_along(inputs, 0), widths = sizes_along(inputs, 1)](const BackwardCall& call) {
        return select_backward(call.grads[0].split_with_sizes_symint(widths, 1), call, rows);
      });
  return output;
}

Tensors index_add_autograd(TensorList values, TensorList indices, SymIntArrayRef num_rows) {
  Tensors tables = index_add_op.below_autograd(values, indices, num_rows);
  if (!needs_gradient(values)) return tables;
  record_backward("GroupedIndexAddBackward", values, variable_outputs(values, tables), indices,
                  [](const BackwardCall& call) {
                    return for_live_groups(call.grads, call,
                                           [](TensorList grads, TensorList live, auto&) {
                                             return select_op(grads, live);
                                           });
                  });
  return tables;
}

}  // namespace

void explain_bad_index(Ints index, int64_t first, int64_t count, int64_t rows, Name name,
                       int64_t group) {
  for (int64_t i = first; i < first + count; ++i) {
    TORCH_CHECK_INDEX(in_range(index[i], rows), name, "[", i, "] is ", index[i],
                      ", out of range: expected a row of group ", group, ", in [0, ", rows, ")");
  }
}

IndexAdd plan_index_add(char* table, int64_t rows, int64_t width, const char* values,
                        int64_t value_stride, ScalarType dtype, Ints index, int64_t count) {
  return {table,
          rows,
          width * (at::isComplexType(dtype) ? 2 : 1),
          values,
          value_stride * static_cast<int64_t>(c10::elementSize(dtype)),
          index,
          count,
          kernel_dtype(c10::toRealValueType(dtype))};
}

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  define(m, "grouped_index_select(Tensor[] inputs, Tensor[] indices) -> Tensor[]", select,
         select_autograd);
  define(m, "grouped_index_select_cat(Tensor[] inputs, Tensor[] indices) -> Tensor", select_cat,
         select_cat_autograd);
  define(m, "grouped_index_add(Tensor[] values, Tensor[] indices, SymInt[] num_rows) -> Tensor[]",
         index_add, index_add_autograd);
}

}  // namespace embmods
