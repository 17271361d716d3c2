// Permuting and regrouping the columns of pooled embeddings.
#include "copy/columns.h"

#include "copy/routes.h"

namespace embmods {
namespace {

struct Feature {
  int64_t input;
  int64_t start;
  int64_t width;
};

using Features = c10::SmallVector<Feature, 128>;

// Appends the features widths[first:first + count] of one input, and returns its width.
int64_t list_features(Features& features, int64_t input, IntArrayRef widths, const char* name,
                      int64_t first, int64_t count) {
  features.reserve(widths.size());
  int64_t start = 0;
  for (int64_t f = first; f < first + count; ++f) {
    check_size(widths[f], {name, f});
    features.push_back({input, start, widths[f]});
    start += widths[f];
    check_size(start, "the sum of the widths");
  }
  return start;
}

// Appends an output that holds the features chosen[first:first + count].
void route_output(Routing& routing, TensorList inputs, const Features& features, IntArrayRef chosen,
                  const char* name, int64_t first, int64_t count,
                  std::optional<ScalarType> out_dtype) {
  const SymInt batch = inputs[0].sym_size(0);
  ScalarType dtype = count == 0 ? inputs[0].scalar_type() : ScalarType::Undefined;
  int64_t width = 0;
  for (int64_t i = first; i < first + count; ++i) {
    TORCH_CHECK_INDEX(in_range(chosen[i], length(features)), Name(name, i), " is ", chosen[i],
                      ", expected a feature in [0, ", features.size(), ")");
    const Feature& feature = features[chosen[i]];
    routing.add_columns(feature.input, length(routing.outputs), batch, feature.start, width,
                        feature.width);
    dtype = promoted(dtype, inputs[feature.input].scalar_type());
    width += feature.width;
    check_size(width, "the width of the result");
  }
  routing.outputs.push_back({{batch, width}, out_dtype.value_or(dtype), dtype});
}

Routing route_permute(TensorList inputs, IntArrayRef embs_dims, IntArrayRef permute) {
  const Tensor& pooled_embs = inputs[0];
  Arguments arguments;
  arguments.check(pooled_embs, "pooled_embs");
  check_rank(pooled_embs, "pooled_embs", 2);
  Features features;
  const int64_t width = list_features(features, 0, embs_dims, "embs_dims", 0, length(embs_dims));
  TORCH_CHECK_VALUE(same_size(pooled_embs.sym_size(1), width), "pooled_embs has width ",
                    pooled_embs.sym_size(1), ", expected ", width, ", the sum of embs_dims");
  Routing routing{arguments.device(), {}, {}, /*keeps_rows=*/true};
  routing.routes.reserve(permute.size() * Route<SymInt>::entries(2));
  route_output(routing, pooled_embs, features, permute, "permute", 0, length(permute), {});
  return routing;
}

Routing route_regroup(TensorList values, IntArrayRef lengths, IntArrayRef keys_per_value,
                      IntArrayRef members, IntArrayRef group_sizes,
                      std::optional<ScalarType> out_dtype) {
  check_count(length(values), "values", length(keys_per_value), "keys");
  TORCH_CHECK_VALUE(!values.empty() || group_sizes.empty(),
                    "values is empty, expected at least one tensor to give the batch size");
  TORCH_CHECK_TYPE(!out_dtype || at::isFloatingType(*out_dtype) || at::isComplexType(*out_dtype) ||
                       at::isIntegralType(*out_dtype, /*includeBool=*/true),
                   "out_dtype is ", *out_dtype,
                   ", expected a bool, integer, float or complex dtype");
  check_parts(keys_per_value, "keys_per_value", length(lengths), "lengths");
  check_parts(group_sizes, "group_sizes", length(members), "members");
  Arguments arguments;
  check_batch(arguments, values, "values");
  Features features;
  for (int64_t t = 0; t < length(values); ++t) {
    const int64_t width =
        list_features(features, t, lengths, "lengths", length(features), keys_per_value[t]);
    TORCH_CHECK_VALUE(same_size(values[t].sym_size(1), width), Name("values", t), " has width ",
                      values[t].sym_size(1), ", expected ", width, ", the sum of ",
                      Name("lengths", t));
  }
  Routing routing{arguments.device(), {}, {}, /*keeps_rows=*/true};
  routing.routes.reserve(members.size() * Route<SymInt>::entries(2));
  for (int64_t g = 0, first = 0; g < length(group_sizes); first += group_sizes[g++]) {
    route_output(routing, values, features, members, "members", first, group_sizes[g], out_dtype);
  }
  return routing;
}

Tensor permute_kernel(const Tensor& pooled_embs, IntArrayRef embs_dims, IntArrayRef permute) {
  return std::move(routes_by<route_permute>(pooled_embs, embs_dims, permute).move()[0]);
}

Tensor permute_autograd(const Tensor& pooled_embs, IntArrayRef embs_dims, IntArrayRef permute) {
  static const Operator<decltype(permute_kernel)> op("embmods::permute_pooled_embeddings");
  Tensor output = op.below_autograd(pooled_embs, embs_dims, permute);
  if (needs_gradient(pooled_embs)) {
    record_routes("PermutePooledEmbeddingsBackward", pooled_embs, output,
                  routes_by<route_permute>(pooled_embs, embs_dims, permute).prepared);
  }
  return output;
}

Tensors regroup_kernel(TensorList values, IntArrayRef lengths, IntArrayRef keys_per_value,
                       IntArrayRef members, IntArrayRef group_sizes,
                       std::optional<ScalarType> out_dtype) {
  return routes_by<route_regroup>(values, lengths, keys_per_value, members, group_sizes, out_dtype)
      .move();
}

Tensors regroup_autograd(TensorList values, IntArrayRef lengths, IntArrayRef keys_per_value,
                         IntArrayRef members, IntArrayRef group_sizes,
                         std::optional<ScalarType> out_dtype) {
  Tensors outputs =
      regroup_op.below_autograd(values, lengths, keys_per_value, members, group_sizes, out_dtype);
  if (needs_gradient(values)) {
    record_routes(
        "RegroupPooledEmbeddingsBackward", values, outputs,
        routes_by<route_regroup>(values, lengths, keys_per_value, members, group_sizes, out_dtype)
            .prepared);
  }
  return outputs;
}

}  // namespace

void check_batch(Arguments& arguments, TensorList values, const char* name) {
  for (int64_t t = 0; t < length(values); ++t) {
    arguments.check(values[t], {name, t});
    check_rank(values[t], {name, t}, 2);
    TORCH_CHECK_VALUE(same_size(values[t].sym_size(0), values[0].sym_size(0)), Name(name, t),
                      " has batch size ", values[t].sym_size(0), ", expected ",
                      values[0].sym_size(0), ", as ", Name(name, 0), " has");
  }
}

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  define(m,
         "permute_pooled_embeddings(Tensor pooled_embs, int[] embs_dims, int[] permute) -> Tensor",
         permute_kernel, permute_autograd);
  define(m,
         "regroup_pooled_embeddings(Tensor[] values, int[] lengths, int[] keys_per_value, "
         "int[] members, int[] group_sizes, ScalarType? out_dtype=None) -> Tensor[]",
         regroup_kernel, regroup_autograd);
}

}  // namespace embmods
