// FBGEMM's operators for combining inputs.
#include "combine/combine.h"

#include "runtime/borrowed.h"

namespace embmods {
namespace {

// FBGEMM marks a feature without weights by a tensor with no elements.
struct Weights {
  Weights(TensorList indices, TensorList per_sample_weights) {
    check_count(length(per_sample_weights), "per_sample_weights", length(indices), "indices_list");
    for (int64_t f = 0; f < length(per_sample_weights); ++f) {
      const Tensor& weights = per_sample_weights[f];
      TORCH_CHECK_TYPE(weights.defined(), Name("per_sample_weights", f),
                       " is None, expected a tensor, which is empty where there are no weights");
      const SymInt count = weights.sym_numel();
      if (are_plain(count) ? count.as_int_unchecked() == 0 : TORCH_GUARD_OR_FALSE(count.sym_eq(0)))
        continue;
      weights.scalar_type() == at::kDouble ? tensors.push_back(weights.to(at::kFloat))
                                           : tensors.push_back(weights);
      features.push_back(f);
    }
  }

  BorrowedTensors tensors;
  std::vector<int64_t> features;
};

Combined with_length(TensorList indices, TensorList lengths, TensorList per_sample_weights,
                     const std::optional<SymInt>& batch_size) {
  const Weights weights(indices, per_sample_weights);
  const std::vector<int64_t> flags(indices.size(), false);
  return combine_op(indices, lengths, weights.tensors, weights.features, "lengths", "lengths",
                    flags, batch_size, at::kInt, false, false);
}

// This is a kernel, not an adapter, because it must read the flags, which a tracer cannot.
Combined with_offsets(TensorList indices, TensorList offsets, TensorList per_sample_weights,
                      const Tensor& include_last_offsets, const std::optional<SymInt>& batch_size) {
  Arguments().check(include_last_offsets, "include_last_offsets");
  TORCH_CHECK_TYPE(include_last_offsets.scalar_type() == at::kBool, "include_last_offsets is ",
                   spelled(include_last_offsets.scalar_type()), ", expected torch.bool");
  const Tensor on_host = include_last_offsets.cpu().contiguous();
  const c10::ArrayRef<bool> flags(on_host.const_data_ptr<bool>(), on_host.numel());
  // FBGEMM gives a feature without bags one empty bag, and the lookups that follow count on it.
  BorrowedTensors bags;
  for (size_t f = 0; f < offsets.size(); ++f) {
    const Tensor& own = offsets[f];
    if (!batch_size && f < flags.size() && own.defined() && own.dim() == 1 &&
        own.numel() == flags[f]) {
      bags.push_back(flags[f] ? own.expand(2) : own.new_zeros(1));
    } else {
      bags.push_back(own);
    }
  }
  const Weights weights(indices, per_sample_weights);
  return combine(indices, bags, weights.tensors, weights.features, flags,
                 {true, true, batch_size, at::kInt, true, true, "indices_list", "offsets_list"});
}

// `Batch` is empty, or the int64_t of the operators with `padding_fused_` in front.
template <class... Batch>
struct Operators {
  static Combined lengths(TensorList indices, TensorList lengths, TensorList weights,
                          Batch... batch) {
    return with_length(indices, lengths, weights, {SymInt(batch)...});
  }

  static Combined offsets(TensorList indices, TensorList offsets, TensorList weights,
                          const Tensor& flags, Batch... batch) {
    return with_offsets(indices, offsets, weights, flags, {SymInt(batch)...});
  }

  static Combined autograd(TensorList indices, TensorList bags, TensorList per_sample_weights,
                           const Tensor& flags, Batch... batch) {
    static const Operator<decltype(offsets)> op(sizeof...(Batch)
                                                    ? "embmods::padding_fused_tbe_input_combine"
                                                    : "embmods::tbe_input_combine");
    Combined result = op.below_autograd(indices, bags, per_sample_weights, flags, batch...);
    if (!needs_gradient(per_sample_weights)) return result;
    const Weights weights(indices, per_sample_weights);
    if (!needs_gradient(weights.tensors)) return result;
    Tensors saved = bags.vec();
    saved.push_back(flags);
    record_weights(indices, weights.tensors, weights.features, std::get<2>(result), saved,
                   [batch...](TensorList ids, TensorList kept) {
                     const Tensors none(ids.size(), ids[0].new_empty({0}, at::kFloat));
                     return op(ids, kept.slice(0, ids.size()), none, kept.back(), batch...);
                   });
    return result;
  }

  static void define_all(torch::Library& m) {
    const std::string prefix = sizeof...(Batch) ? "padding_fused_" : "";
    const std::string end =
        std::string(sizeof...(Batch) ? ", int batch_size" : "") + ") -> (Tensor, Tensor, Tensor)";
    define_adapter(m,
                   (prefix +
                    "tbe_input_combine_with_length(Tensor[] indices_list, "
                    "Tensor[] lengths_list, Tensor[] per_sample_weights" +
                    end)
                       .c_str(),
                   lengths);
    // embmods/_shapes.py gives this one its shapes.
    define_for(m, {c10::DispatchKey::CPU, c10::DispatchKey::CUDA},
               (prefix +
                "tbe_input_combine(Tensor[] indices_list, Tensor[] offsets_list, "
                "Tensor[] per_sample_weights, Tensor include_last_offsets" +
                end)
                   .c_str(),
               offsets, torch::CppFunction(autograd));
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(embmods, m) {
  Operators<>::define_all(m);
  Operators<int64_t>::define_all(m);
}

}  // namespace embmods
