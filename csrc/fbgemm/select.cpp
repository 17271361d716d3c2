// FBGEMM's operators for selecting rows.
#include "copy/select.h"

#include "runtime/launch.h"
#include "runtime/output.h"

namespace embmods {
namespace {

Tensors group_index_select_dim0(TensorList input_group, TensorList indices_group) {
  const auto is_scalar = [](const Tensor& tensor) { return tensor.defined() && tensor.dim() == 0; };
  if (std::none_of(input_group.begin(), input_group.end(), is_scalar) &&
      std::none_of(indices_group.begin(), indices_group.end(), is_scalar)) {
    return select_op(input_group, indices_group);
  }
  const auto with_a_dimension = [&](TensorList tensors) {
    Tensors results;
    for (const Tensor& tensor : tensors)
      results.push_back(is_scalar(tensor) ? tensor.view(1) : tensor);
    return results;
  };
  Tensors outputs = select_op(with_a_dimension(input_group), with_a_dimension(indices_group));
  for (size_t g = 0; g < outputs.size(); ++g) {
    if (is_scalar(input_group[g])) outputs[g] = outputs[g].squeeze(0);
  }
  return outputs;
}

// Tables that lie one after the other in a flat tensor, as do their indices and selected rows.
// With `side_by_side`, the rows are those of cat(..., dim=1).
struct FlatGroups {
  SymIntArrayRef counts, rows, columns;
  bool side_by_side;
  SymInt table_size = 0, selected_size = 0, total_columns = 0;

  at::Device check(const Tensor& data, const char* name, const Tensor& indices, bool holds_tables) {
    Arguments arguments;
    arguments.check(data, name);
    check_rank(data, name, 1);
    arguments.check_int_list(indices, "indices");
    check_count(length(rows), "input_rows", length(counts), "input_num_indices");
    check_count(length(columns), "input_columns", length(counts), "input_num_indices");
    SymInt total_count = 0;
    for (int64_t g = 0; g < length(counts); ++g) {
      check_size(counts[g], {"input_num_indices", g});
      check_size(rows[g], {"input_rows", g});
      check_size(columns[g], {"input_columns", g});
      TORCH_CHECK_VALUE(!side_by_side || same_size(counts[g], counts[0]),
                        Name("input_num_indices", g), " is ", counts[g], ", expected ", counts[0],
                        ", as permute_output_dim_0_1 needs equal counts");
      const Name sum("a sum over the groups");
      add_size(table_size, checked_product(rows[g], columns[g]), sum);
      add_size(selected_size, checked_product(counts[g], columns[g]), sum);
      add_size(total_columns, columns[g], sum);
      add_size(total_count, counts[g], sum);
    }
    TORCH_CHECK_VALUE(same_size(indices.sym_size(0), total_count), "indices has ",
                      indices.sym_size(0), " elements, expected ", total_count,
                      ", the sum of input_num_indices");
    const SymInt& expected = holds_tables ? table_size : selected_size;
    TORCH_CHECK_VALUE(same_size(data.sym_size(0), expected), name, " has ", data.sym_size(0),
                      " elements, expected ", expected, " from the groups' rows and columns");
    return arguments.device();
  }

  struct Group {
    int64_t number, count, rows, columns, first_index, table_start, selected_start, selected_stride;
  };

  template <class Body>
  void for_each(Body body) const {
    for (Group g{}; g.number < length(counts); ++g.number) {
      g.count = counts[g.number].expect_int();
      g.rows = rows[g.number].expect_int();
      g.columns = columns[g.number].expect_int();
      g.selected_stride = side_by_side ? total_columns.expect_int() : g.columns;
      body(g);
      g.first_index += g.count;
      g.table_start += g.rows * g.columns;
      g.selected_start += side_by_side ? g.columns * (g.count > 0) : g.count * g.columns;
    }
  }

  [[noreturn]] void explain_fault(Ints index) const {
    for_each([&](const Group& g) {
      explain_bad_index(index, g.first_index, g.count, g.rows, "indices", g.number);
    });
    fail_on_changed_data();
  }
};

Ints starting_at(Ints ints, int64_t first) {
  ints.data = static_cast<const char*>(ints.data) + first * ints.stride * (ints.wide ? 8 : 4);
  return ints;
}

char* element(const Tensor& dense, int64_t position) {
  return Window::reading(dense).data + position * dense.element_size();
}

Tensor batch_select(const Tensor& inputs, const Tensor& indices, SymIntArrayRef counts,
                    SymIntArrayRef rows, SymIntArrayRef columns, bool side_by_side) {
  FlatGroups groups{counts, rows, columns, side_by_side};
  const at::Device device = groups.check(inputs, "inputs", indices, true);
  const ScalarType dtype = inputs.scalar_type();
  Tensor output = new_output({groups.selected_size}, dtype, device);
  if (device.is_meta()) return output;
  const Tensor tables = inputs.contiguous();
  CopyPlanner planner(device, length(counts));
  groups.for_each([&](const FlatGroups::Group& g) {
    const int64_t to[] = {g.selected_stride, 1}, from[] = {g.columns, 1};
    planner.add_indexed({element(output, g.selected_start), to, dtype},
                        {element(tables, g.table_start), from, dtype}, {g.count, g.columns},
                        starting_at(as_ints(indices), g.first_index), g.rows);
  });
  if (!planner.run()) groups.explain_fault(as_ints(indices));
  return output;
}

Tensor batch_add(const Tensor& values, const Tensor& indices, SymIntArrayRef counts,
                 SymIntArrayRef rows, SymIntArrayRef columns, bool side_by_side) {
  FlatGroups groups{counts, rows, columns, side_by_side};
  const at::Device device = groups.check(values, "values", indices, false);
  const ScalarType dtype = summable(values.scalar_type());
  if (device.is_meta()) return new_output({groups.table_size}, values.scalar_type(), device);
  const Tensor tables = new_output({groups.table_size}, dtype, device);
  const Tensor selected = values.to(dtype).contiguous();
  IndexAddPlan plan;
  groups.for_each([&](const FlatGroups::Group& g) {
    plan.groups.push_back(plan_index_add(
        element(tables, g.table_start), g.rows, g.columns, element(selected, g.selected_start),
        g.selected_stride, dtype, starting_at(as_ints(indices), g.first_index), g.count));
  });
  if (!launch(plan, device)) groups.explain_fault(as_ints(indices));
  return tables.to(values.scalar_type());
}

const Operator<decltype(batch_select)> select_and_add[] = {
    Operator<decltype(batch_select)>("embmods::batch_index_select_dim0"),
    Operator<decltype(batch_select)>("embmods::batch_index_add_dim0")};

// Each of the two is the other's backward.
template <bool adds>
Tensor batch_autograd(const Tensor& data, const Tensor& indices, SymIntArrayRef counts,
                      SymIntArrayRef rows, SymIntArrayRef columns, bool side_by_side) {
  Tensor output =
      select_and_add[adds].below_autograd(data, indices, counts, rows, columns, side_by_side);
  if (!needs_gradient(data)) return output;
  record_backward(adds ? "BatchIndexAddBackward" : "BatchIndexSelectBackward", data, output,
                  indices,
                  [counts = counts.vec(), rows = rows.vec(), columns = columns.vec(),
                   side_by_side](const BackwardCall& call) {
                    return Tensors{select_and_add[!adds](call.grads[0], call.saved[0], counts, rows,
                                                         columns, side_by_side)};
                  });
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  define_adapter(
      m, "group_index_select_dim0(Tensor[] input_group, Tensor[] indices_group) -> Tensor[]",
      group_index_select_dim0);
  const std::string rest =
      "Tensor indices, SymInt[] input_num_indices, SymInt[] input_rows, SymInt[] input_columns, "
      "bool permute_output_dim_0_1=False) -> Tensor";
  define(m, ("batch_index_select_dim0(Tensor inputs, " + rest).c_str(), batch_select,
         batch_autograd<false>);
  define(m, ("batch_index_add_dim0(Tensor values, " + rest).c_str(), batch_add,
         batch_autograd<true>);
}

}  // namespace embmods
