// Combining the ids, bags and weights of many features: checks, plan and operator.
#include "combine/combine.h"

#include "runtime/launch.h"
#include "runtime/output.h"

namespace embmods {
namespace {

constexpr int64_t kMaxBatchSize = std::numeric_limits<int32_t>::max();

void check_settings(const CombineSettings& settings) {
  const auto& dtype = settings.index_dtype;
  TORCH_CHECK_TYPE(!dtype || in_range(static_cast<int64_t>(*dtype), c10::NumScalarTypes - 1),
                   "index_dtype is the number ", static_cast<int>(*dtype), ", expected a dtype");
  TORCH_CHECK_TYPE(!dtype || dtype == at::kInt || dtype == at::kLong, "index_dtype is ",
                   spelled(*dtype), ", expected torch.int32 or torch.int64");
  const auto& batch = settings.batch_size;
  TORCH_CHECK_VALUE(!batch || batch->is_symbolic() || (*batch >= 0 && *batch <= kMaxBatchSize),
                    "batch_size is ", *batch, ", expected 0 to ", kMaxBatchSize);
  TORCH_CHECK_VALUE(!settings.allow_padding || (settings.offsets_in && settings.offsets_out),
                    "allow_padding is True with lengths, expected offsets as both input_layout "
                    "and output_layout");
}

bool is_offsets(std::string_view layout, const char* name) {
  TORCH_CHECK_VALUE(layout == "offsets" || layout == "lengths", name, " is '", layout,
                    "', expected 'offsets' or 'lengths'");
  return layout == "offsets";
}

Combined combine_kernel(TensorList indices, TensorList bags, TensorList weights,
                        IntArrayRef weighted, std::string_view input_layout,
                        std::string_view output_layout, IntArrayRef include_last_offsets,
                        std::optional<SymInt> batch_size, std::optional<ScalarType> index_dtype,
                        bool allow_padding, bool check_lengths) {
  c10::SmallVector<bool, 256> flags;
  for (bool flag : include_last_offsets) flags.push_back(flag);
  return combine(
      indices, bags, weights, weighted, flags,
      {is_offsets(input_layout, "input_layout"), is_offsets(output_layout, "output_layout"),
       std::move(batch_size), index_dtype, allow_padding, check_lengths});
}

Combined combine_autograd(TensorList indices, TensorList bags, TensorList weights,
                          IntArrayRef weighted, std::string_view input_layout,
                          std::string_view output_layout, IntArrayRef include_last_offsets,
                          std::optional<SymInt> batch_size, std::optional<ScalarType> index_dtype,
                          bool allow_padding, bool check_lengths) {
  Combined result = combine_op.below_autograd(indices, bags, weights, weighted, input_layout,
                                              output_layout, include_last_offsets, batch_size,
                                              index_dtype, allow_padding, check_lengths);
  if (!needs_gradient(weights)) return result;
  Recombine recombine = [flags = include_last_offsets.vec(), batch_size](TensorList ids,
                                                                         TensorList saved) {
    return combine_op(ids, saved, TensorList(), IntArrayRef(), "offsets", "offsets", flags,
                      batch_size, at::kLong, true, true);
  };
  record_weights(indices, weights, weighted, std::get<2>(result),
                 allow_padding ? bags : TensorList(), allow_padding ? recombine : nullptr);
  return result;
}

}  // namespace

Combined combine(TensorList indices, TensorList bags, TensorList weights, IntArrayRef weighted,
                 c10::ArrayRef<bool> include_last_offsets, const CombineSettings& settings) {
  const char* const indices_name = settings.indices_name;
  const int64_t count = length(indices);
  check_settings(settings);
  TORCH_CHECK_VALUE(count > 0, indices_name, " is empty, expected at least one feature");
  check_count(length(bags), settings.bags_name, count, indices_name);
  check_count(length(include_last_offsets), "include_last_offsets", count, indices_name);
  check_count(length(weighted), "weighted", length(weights), "weights");

  Arguments arguments;
  CombinePlan plan{};
  plan.features.reserve(count);
  SymInt num_ids = 0, num_bags = 0;
  bool any_wide = false;
  for (int64_t f = 0; f < count; ++f) {
    const Name name(settings.bags_name, f);
    arguments.check_int_list(indices[f], {indices_name, f});
    arguments.check_int_list(bags[f], name);
    any_wide |= indices[f].scalar_type() == at::kLong || bags[f].scalar_type() == at::kLong;
    const bool has_last = settings.offsets_in && include_last_offsets[f];
    const SymInt& entries = size_at(bags[f], 0);
    const SymInt own_bags =
        are_plain(entries) ? SymInt(entries.as_int_unchecked() - has_last) : entries - has_last;
    TORCH_CHECK_VALUE(at_most(0, own_bags), name,
                      " is empty, expected at least the last offset, as include_last_offsets says");
    const SymInt& out_bags = settings.batch_size ? *settings.batch_size : own_bags;
    TORCH_CHECK_VALUE(!settings.batch_size || at_most(own_bags, out_bags), name, " has ", own_bags,
                      " bags, expected at most batch_size, ", out_bags);
    if (!arguments.device().is_meta()) {
      plan.features.push_back({as_ints(indices[f]),
                               as_ints(bags[f]),
                               {},
                               indices[f].numel(),
                               bags[f].numel(),
                               own_bags.as_int_unchecked(),
                               out_bags.as_int_unchecked(),
                               num_ids.as_int_unchecked(),
                               num_bags.as_int_unchecked()});
    }
    add_size(num_ids, size_at(indices[f], 0), "the number of ids");
    add_size(num_bags, out_bags, "the number of bags");
  }
  const at::Device device = arguments.device();
  ScalarType weight_dtype = at::kFloat;
  for (int64_t i = 0; i < length(weights); ++i) {
    const int64_t f = weighted[i];
    TORCH_CHECK_INDEX(in_range(f, count) && (i == 0 || f > weighted[i - 1]), Name("weighted", i),
                      " is ", f, ", expected rising feature numbers below ", count);
    const Name name("per_sample_weights", f);
    arguments.check_floats(weights[i], name);
    check_rank(weights[i], name, 1);
    TORCH_CHECK_VALUE(same_size(size_at(weights[i], 0), size_at(indices[f], 0)), name, " has ",
                      weights[i].sym_size(0), " weights, expected ", indices[f].sym_size(0),
                      ", one for each id of feature ", f);
    weight_dtype = promoted(weight_dtype, weights[i].scalar_type());
    if (!device.is_meta()) plan.features[f].weights = as_floats(weights[i]);
  }

  const ScalarType dtype = settings.index_dtype.value_or(any_wide ? at::kLong : at::kInt);
  TORCH_CHECK_VALUE(dtype == at::kLong || !settings.offsets_out || num_ids.is_symbolic() ||
                        fits_int32(num_ids.expect_int()),
                    "the offsets of ", num_ids,
                    " ids do not fit int32, expected index_dtype=torch.int64");
  Tensor all_ids = new_output({num_ids}, dtype, device);
  Tensor all_bags = new_output({num_bags + settings.offsets_out}, dtype, device);
  Tensor all_weights = new_output({weights.empty() ? 0 : num_ids}, weight_dtype, device);
  if (!device.is_meta()) {
    plan.output = {all_ids.mutable_data_ptr(),
                   all_bags.mutable_data_ptr(),
                   all_weights.mutable_data_ptr(),
                   num_ids.expect_int(),
                   num_bags.expect_int(),
                   dtype == at::kLong,
                   weight_dtype == at::kDouble,
                   settings.offsets_in,
                   settings.offsets_out,
                   settings.allow_padding,
                   settings.check_lengths || settings.offsets_out};
    if (!launch(plan, device)) explain_combine_fault(plan, settings);
  }
  return {std::move(all_ids), std::move(all_bags), std::move(all_weights)};
}

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  // The flags are integers because torch.jit.trace cannot record a list of bools.
  define(m,
         "combine_tbe_inputs(Tensor[] indices, Tensor[] bags, Tensor[] weights, int[] weighted, "
         "str input_layout, str output_layout, int[] include_last_offsets, SymInt? batch_size, "
         "ScalarType? index_dtype, bool allow_padding, bool check_lengths=True) "
         "-> (Tensor, Tensor, Tensor)",
         combine_kernel, combine_autograd);
}

}  // namespace embmods
