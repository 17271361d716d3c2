// The gradient of the combined weights: each feature gets its own stretch back.
#include "combine/combine.h"
#include "copy/select.h"

namespace embmods {
namespace {

// Puts the gradient back in input order. Padding has the constant weight 1, and so gets zero.
Tensor undo_padding(const Tensor& grad, SymIntArrayRef counts, TensorList saved,
                    const Recombine& recombine) {
  const Tensor places = at::arange(grad.sym_size(0), grad.options().dtype(at::kLong));
  const auto [origins, offsets, none] = recombine(places.split_with_sizes_symint(counts), saved);
  const Tensor in_bags = grad.masked_fill(places.ge(offsets.select(0, -1)), 0);
  return index_add_op(in_bags, origins, grad.sym_sizes())[0];
}

}  // namespace

void record_weights(TensorList indices, TensorList weights, IntArrayRef weighted,
                    const Tensor& combined, TensorList saved, Recombine recombine) {
  std::vector<SymInt> counts;
  counts.reserve(indices.size());
  for (const Tensor& ids : indices) counts.push_back(ids.sym_size(0));
  record_backward("CombineTBEInputsBackward", weights, combined, saved,
                  [counts = std::move(counts), weighted = weighted.vec(),
                   recombine = std::move(recombine)](const BackwardCall& call) {
                    const Tensor& grad = call.grads[0];
                    Tensors parts =
                        (recombine ? undo_padding(grad, counts, call.saved, recombine) : grad)
                            .split_with_sizes_symint(counts);
                    Tensors results;
                    for (int64_t feature : weighted) results.push_back(std::move(parts[feature]));
                    return results;
                  });
}

}  // namespace embmods
