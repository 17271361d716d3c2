// FBGEMM's operators for permuting and regrouping pooled embeddings.
#include "copy/columns.h"
#include "copy/table_columns.h"
#include "runtime/launch.h"

namespace embmods {
namespace {

using Strings = std::vector<std::vector<std::string>>;

// Reading is free on the CPU. Elsewhere it waits for the device, or makes a data-dependent size.
SymInt result_width(const Tensor& pooled_embs, TensorList table, bool allow_duplicates) {
  const bool on_host = pooled_embs.is_cpu() && target_for(at::kCPU) != Target::cuda;
  if (on_host && !at::areAnyTensorSubclassLike(table)) {
    return permuted_width(pooled_embs, table);
  }
  if (!allow_duplicates && table[0].sym_numel() == table[1].sym_numel() + 1) {
    return pooled_embs.sym_size(1);
  }
  TORCH_CHECK_VALUE(at_most(1, table[2].sym_size(0)),
                    "inv_offset_dim_list is empty, expected it to end with the result's width");
  const SymInt width = table[2].select(0, -1).item().toSymInt();
  TORCH_CHECK_VALUE(at_most(0, width), "inv_offset_dim_list ends with ", width,
                    ", expected a width");
  return width;
}

template <bool allow_duplicates>
Tensor permute_pooled_embs(const Tensor& pooled_embs, const Tensor& offset_dim_list,
                           const Tensor& permute_list, const Tensor& inv_offset_dim_list,
                           const Tensor& inv_permute_list) {
  Arguments arguments;
  arguments.check(pooled_embs, "pooled_embs");
  // Beside meta embeddings the tables may be real: only their values tell a width with repeats.
  if (pooled_embs.is_meta()) arguments = Arguments();
  arguments.check_int_list(offset_dim_list, "offset_dim_list");
  arguments.check_int_list(permute_list, "permute_list");
  arguments.check_int_list(inv_offset_dim_list, "inv_offset_dim_list");
  if (pooled_embs.dim() > 2) {
    const Tensor rows = pooled_embs.movedim(1, -1);
    const Tensor permuted = permute_pooled_embs<allow_duplicates>(
        rows.flatten(0, -2), offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list);
    return permuted.unflatten_symint(0, rows.sym_sizes().slice(0, rows.dim() - 1))
        .movedim(-1, 1)
        .contiguous();
  }
  check_rank(pooled_embs, "pooled_embs", 2);
  Tensor table[] = {offset_dim_list, permute_list, inv_offset_dim_list};
  const SymInt width = result_width(pooled_embs, table, allow_duplicates);
  if (pooled_embs.is_meta()) {
    for (Tensor& list : table) list = list.to(at::kMeta);
  }
  return route_columns_op(pooled_embs, table, width, false)[0];
}

Tensors permute_multi_embedding(TensorList pooled_embs, const Tensor& permutes,
                                const Tensor& in_shapes, const Tensor& /*out_shapes*/,
                                SymIntArrayRef out_lengths) {
  if (out_lengths.empty()) return {};
  return route_columns_op(pooled_embs, TensorList{permutes, in_shapes}, out_lengths, false);
}

Tensors regroup_keyed_tensor(TensorList pooled_embs, const Strings& keys,
                             const std::vector<std::vector<int64_t>>& lengths,
                             const Strings& groups) {
  check_count(length(lengths), "lengths", length(keys), "keys");
  ska::flat_hash_map<std::string_view, int64_t> numbers;
  std::vector<int64_t> flat_lengths, keys_per_value, members, group_sizes;
  size_t num_keys = 0;
  for (const auto& names : keys) num_keys += names.size();
  numbers.reserve(num_keys);
  flat_lengths.reserve(num_keys);
  members.reserve(num_keys);
  for (int64_t t = 0; t < length(keys); ++t) {
    TORCH_CHECK_VALUE(lengths[t].size() == keys[t].size(), Name("lengths", t), " has ",
                      lengths[t].size(), " entries, expected ", keys[t].size(), ", as ",
                      Name("keys", t), " has");
    keys_per_value.push_back(length(keys[t]));
    for (size_t k = 0; k < keys[t].size(); ++k) {
      numbers.emplace(keys[t][k], length(flat_lengths));  // Of a key listed twice, the first wins.
      flat_lengths.push_back(lengths[t][k]);
    }
  }
  for (int64_t g = 0; g < length(groups); ++g) {
    group_sizes.push_back(length(groups[g]));
    for (size_t k = 0; k < groups[g].size(); ++k) {
      const auto found = numbers.find(groups[g][k]);
      TORCH_CHECK_VALUE(found != numbers.end(), Name("groups", g), "[", k, "] is '", groups[g][k],
                        "', expected a key that keys lists");
      members.push_back(found->second);
    }
  }
  return regroup_op(pooled_embs, flat_lengths, keys_per_value, members, group_sizes, std::nullopt);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  for (const std::string suffix : {"", "_auto_grad"}) {
    const std::string rest = suffix +
                             "(Tensor pooled_embs, Tensor offset_dim_list, Tensor permute_list, "
                             "Tensor inv_offset_dim_list, Tensor inv_permute_list) -> Tensor";
    define_adapter(m, ("permute_pooled_embs" + rest).c_str(), permute_pooled_embs<false>);
    define_adapter(m, ("permute_duplicate_pooled_embs" + rest).c_str(), permute_pooled_embs<true>);
  }
  define_adapter(m,
                 "permute_multi_embedding(Tensor[] pooled_embs, Tensor permutes, Tensor in_shapes, "
                 "Tensor out_shapes, SymInt[] out_lengths) -> Tensor[]",
                 permute_multi_embedding);
  define_adapter(m,
                 "regroup_keyed_tensor(Tensor[] pooled_embs, str[][] keys, int[][] lengths, "
                 "str[][] groups) -> Tensor[]",
                 regroup_keyed_tensor);
}

}  // namespace embmods
