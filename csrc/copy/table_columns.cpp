// Moving columns by routes that are held in tensors. The operator reversed is its own backward.
#include "copy/table_columns.h"

#include "copy/columns.h"
#include "copy/route_table.h"
#include "copy/routes.h"
#include "runtime/launch.h"
#include "runtime/output.h"

namespace embmods {
namespace {

void check_table(Arguments& arguments, TensorList table, int64_t inputs, int64_t outputs) {
  if (table.size() == 2) {
    arguments.check_ints(table[0], "permutes");
    check_rank(table[0], "permutes", 2);
    TORCH_CHECK_VALUE(at_most(5, table[0].sym_size(1)), "permutes has rows of ",
                      table[0].sym_size(1), " numbers, expected 6");
    arguments.check_int_list(table[1], "in_shapes");
    TORCH_CHECK_VALUE(same_size(table[1].sym_size(0), inputs), "in_shapes has ",
                      table[1].sym_size(0), " entries, expected ", inputs, ", as pooled_embs has");
    return;
  }
  TORCH_CHECK_VALUE(table.size() == 3 && inputs == 1 && outputs == 1, "table has ", table.size(),
                    " tensors, expected 2, or 3 with one input and one output");
  arguments.check_int_list(table[0], "offset_dim_list");
  arguments.check_int_list(table[1], "permute_list");
  arguments.check_int_list(table[2], "inv_offset_dim_list");
  TORCH_CHECK_VALUE(at_most(1, table[0].sym_size(0)),
                    "offset_dim_list is empty, expected it to start with 0");
}

// The first tensor must be contiguous.
RouteTable read_table(TensorList table) {
  if (table.size() == 2) {
    const Ints rows{table[0].const_data_ptr(), 1, table[0].scalar_type() == at::kLong};
    return {table[0].size(0), rows, table[0].size(1), as_ints(table[1]), {}, {}, {}, 0};
  }
  return {table[1].numel(),    {}, 0, {}, as_ints(table[1]), as_ints(table[0]), {},
          table[0].numel() - 1};
}

// Like FBGEMM's CPU kernel, this works out a permutation's output offsets by itself.
std::vector<ColumnRoute> read_routes(const RouteTable& table, IntArrayRef input_widths) {
  for (int64_t t = 0; t < length(input_widths); ++t) {
    TORCH_CHECK_VALUE(input_widths[t] == table.input_width(t),
                      Name("pooled_embs", table.offsets.data ? -1 : t), " has width ",
                      input_widths[t], ", expected ", table.input_width(t), ", as ",
                      table.offsets.data ? "offset_dim_list" : "in_shapes", " says");
  }
  std::vector<ColumnRoute> routes(table.count);
  for (int64_t i = 0, start = 0; i < table.count; ++i) {
    ColumnRoute& route = routes[i] = table[i];
    if (table.rows.data) continue;
    TORCH_CHECK_INDEX(in_range(table.permute[i], table.num_features), Name("permute_list", i),
                      " is ", table.permute[i], ", expected a feature in [0, ", table.num_features,
                      ")");
    TORCH_CHECK_VALUE(within(route.input_start, route.width, input_widths[0]),
                      Name("offset_dim_list", table.permute[i]), " is ", route.input_start,
                      ", expected offsets that rise from 0 to the width of pooled_embs");
    route.output_start = start;
    start += route.width;
    check_size(start, "the width of the result");
  }
  return routes;
}

void check_routes(std::vector<ColumnRoute>& routes, IntArrayRef input_widths,
                  IntArrayRef output_widths) {
  for (int64_t i = 0; i < length(routes); ++i) {
    const ColumnRoute& r = routes[i];
    TORCH_CHECK_INDEX(in_range(r.input, length(input_widths)) &&
                          in_range(r.output, length(output_widths)) &&
                          within(r.input_start, r.width, input_widths[r.input]) &&
                          within(r.output_start, r.width, output_widths[r.output]),
                      Name("permutes", i), " moves ", r.width, " columns from column ",
                      r.input_start, " of input ", r.input, " to column ", r.output_start,
                      " of output ", r.output, ", expected columns inside inputs of widths ",
                      input_widths, " and outputs of widths ", output_widths);
  }
  const auto earlier = [](const ColumnRoute& a, const ColumnRoute& b) {
    return std::tie(a.output, a.output_start, a.width) <
           std::tie(b.output, b.output_start, b.width);
  };
  if (!std::is_sorted(routes.begin(), routes.end(), earlier))
    std::sort(routes.begin(), routes.end(), earlier);
  at::DimVector filled(output_widths.size(), 0);
  for (const ColumnRoute& r : routes) {
    if (r.width == 0) continue;
    TORCH_CHECK_VALUE(r.output_start == filled[r.output], "permutes writes output ", r.output,
                      " at column ", r.output_start, ", expected ", filled[r.output],
                      ", so that each column is written once");
    filled[r.output] += r.width;
  }
  TORCH_CHECK_VALUE(IntArrayRef(filled) == output_widths, "the routes fill ", IntArrayRef(filled),
                    " columns, expected the output widths ", output_widths);
}

Tensors route_on_host(TensorList inputs, const RouteTable& table, Routing routing, bool reverse) {
  at::DimVector from, to;
  for (const Tensor& input : inputs) from.push_back(input.sizes()[1]);
  for (const auto& output : routing.outputs) to.push_back(output.shape[1].expect_int());
  if (reverse) std::swap(from, to);
  std::vector<ColumnRoute> routes = read_routes(table, from);
  const IntArrayRef numbers(reinterpret_cast<const int64_t*>(routes.data()),
                            routes.size() * sizeof(ColumnRoute) / sizeof(int64_t));
  Routes call(
      inputs, Settings(reinterpret_cast<const void*>(route_on_host), reverse, from, to, numbers),
      [&] {
        check_routes(routes, from, to);
        const SymInt batch = inputs[0].sym_size(0);
        routing.routes.reserve(routes.size() * Route<SymInt>::entries(2));
        for (const ColumnRoute& forward : routes) {
          const ColumnRoute r = reverse ? forward.reversed() : forward;
          routing.add_columns(r.input, r.output, batch, r.input_start, r.output_start, r.width);
        }
        return std::move(routing);
      });
  return reverse ? call.sum() : call.move();
}

#if defined(EMBMODS_WITH_CUDA)
Tensors route_on_device(TensorList inputs, const RouteTable& table, const Routing& routing,
                        ScalarType result_dtype, bool reverse) {
  const ScalarType dtype = reverse ? summable(result_dtype) : result_dtype;
  const auto element = static_cast<int64_t>(c10::elementSize(dtype));
  RouteTablePlan plan{
      table, reverse, inputs[0].size(0), element, kernel_dtype(c10::toRealValueType(dtype)),
      {},    {}};
  const auto matrix = [&](const Tensor& tensor) {
    return Matrix{Window::reading(tensor).data, tensor.stride(0) * element, tensor.size(1)};
  };
  Tensors dense, outputs;
  for (const Tensor& input : inputs) {
    plan.sources.push_back(matrix(dense.emplace_back(with_dense_rows(input.to(dtype), 1))));
  }
  for (const auto& output : routing.outputs) {
    plan.targets.push_back(
        matrix(outputs.emplace_back(new_output(output.shape, dtype, routing.device))));
  }
  TorchServices services(routing.device);
  run<Target::cuda>(plan, services);
  for (Tensor& output : outputs) output = output.to(result_dtype);
  return outputs;
}
#endif

Tensors route_columns(TensorList inputs, TensorList table, SymIntArrayRef out_widths,
                      bool reverse) {
  TORCH_CHECK_VALUE(!inputs.empty(), "pooled_embs is empty, expected at least one tensor");
  Arguments arguments;
  check_batch(arguments, inputs, "pooled_embs");
  check_table(arguments, table, reverse ? length(out_widths) : length(inputs),
              reverse ? length(inputs) : length(out_widths));
  // Which inputs reach an output is data, so all of them decide its dtype.
  ScalarType dtype = ScalarType::Undefined;
  for (const Tensor& input : inputs) dtype = promoted(dtype, input.scalar_type());
  // Only the general plan refuses to sum what cannot be summed.
  Routing routing{arguments.device(), {}, {}, /*keeps_rows=*/!reverse || is_float(dtype)};
  for (int64_t o = 0; o < length(out_widths); ++o) {
    check_size(out_widths[o], {"out_lengths", o});
    routing.outputs.push_back({{inputs[0].sym_size(0), out_widths[o]}, dtype, dtype});
  }
  if (routing.device.is_meta()) return move_routes(inputs, routing);
  c10::SmallVector<Tensor, 3> dense(table.begin(), table.end());
  dense[0] = dense[0].contiguous();
  RouteTable routes = read_table(dense);
  [[maybe_unused]] const Target target = target_for(routing.device);
#if defined(EMBMODS_WITH_CUDA)
  if (target == Target::cuda) {
    if (table.size() == 3) {
      TORCH_CHECK_VALUE(table[2].numel() >= routes.count, "inv_offset_dim_list has ",
                        table[2].numel(), " entries, expected ", routes.count + 1,
                        ", one more than permute_list has");
      routes.output_offsets = as_ints(table[2]);
    }
    return route_on_device(inputs, routes, routing, dtype, reverse);
  }
#endif
  return route_on_host(inputs, routes, std::move(routing), reverse);
}

Tensors route_columns_autograd(TensorList inputs, TensorList table, SymIntArrayRef out_widths,
                               bool reverse) {
  Tensors outputs = route_columns_op.below_autograd(inputs, table, out_widths, reverse);
  if (!needs_gradient(inputs)) return outputs;
  std::vector<SymInt> in_widths;
  for (const Tensor& input : inputs) in_widths.push_back(input.sym_size(1));
  record_backward("RouteColumnsBackward", inputs, outputs, table,
                  [in_widths, out_widths = out_widths.vec(), reverse](const BackwardCall& call) {
                    Tensors grads = call.grads;
                    const Tensor some = *std::find_if(grads.begin(), grads.end(),
                                                      [](const Tensor& g) { return g.defined(); });
                    for (size_t o = 0; o < grads.size(); ++o) {
                      if (grads[o].defined()) continue;
                      grads[o] =
                          some.new_zeros({1}).expand_symint({some.sym_size(0), out_widths[o]});
                    }
                    return route_columns_op(grads, call.saved, in_widths, !reverse);
                  });
  return outputs;
}

}  // namespace

int64_t permuted_width(const Tensor& pooled_embs, TensorList table) {
  Arguments arguments;
  arguments.check(pooled_embs, "pooled_embs");
  check_table(arguments, table, 1, 1);
  const auto routes = read_routes(read_table(table), pooled_embs.size(1));
  return routes.empty() ? 0 : routes.back().output_start + routes.back().width;
}

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  define(m,
         "route_columns(Tensor[] inputs, Tensor[] table, SymInt[] out_widths, bool reverse) -> "
         "Tensor[]",
         route_columns, route_columns_autograd);
}

}  // namespace embmods
