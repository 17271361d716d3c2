#include "runtime/operator.h"

#include "runtime/checks.h"

namespace embmods {
namespace {

namespace autograd = torch::autograd;

class BackwardNode final : public autograd::Node {
 public:
  BackwardNode(const char* name, TensorList inputs, TensorList saved, Backward backward)
      : Node(autograd::collect_next_edges(inputs)), name_(name), backward_(std::move(backward)) {
    saved_.reserve(saved.size());
    for (const Tensor& tensor : saved) saved_.emplace_back(tensor, /*is_output=*/false);
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    std::lock_guard lock(mutex_);
    for (auto& variable : saved_) variable.reset_data();
  }

 private:
  Tensors apply(Tensors&& grads) override {
    const auto defined = [](const Tensor& grad) { return grad.defined(); };
    if (std::none_of(grads.begin(), grads.end(), defined)) return Tensors(num_outputs());
    std::lock_guard lock(mutex_);
    Tensors saved;
    saved.reserve(saved_.size());
    for (const auto& variable : saved_) saved.push_back(variable.unpack());
    std::vector<bool> needed(num_outputs());
    for (size_t i = 0; i < needed.size(); ++i) needed[i] = task_should_compute_output(i);
    Tensors results = backward_({grads, saved, needed});
    // The engine casts each gradient to its input's dtype, but not from complex to real.
    for (size_t i = 0; i < results.size(); ++i) {
      if (!needed[i] || !results[i].defined() || !results[i].is_complex()) continue;
      const auto& input = next_edge(i).function->input_metadata(next_edge(i).input_nr);
      if (!at::isComplexType(input.dtype().toScalarType())) results[i] = at::real(results[i]);
    }
    return results;
  }

  const char* name_;
  Backward backward_;
  std::vector<autograd::SavedVariable> saved_;
};

// Older versions of torch hold nodes in a shared_ptr, newer ones in an intrusive_ptr.
template <class Node, class... Args>
decltype(autograd::Edge::function) make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  } else {
    return std::shared_ptr<Node>(new Node(std::forward<Args>(args)...),
                                 [](auto* node) { deleteNode(node); });
  }
}

}  // namespace

DirectCalls* embmods_direct_calls() {
  static auto* const calls = new DirectCalls;
  return calls;
}

bool needs_gradient(TensorList inputs) {
  bool needed = false;
  for (int64_t i = 0; i < length(inputs); ++i) {
    const Tensor& input = inputs[i];
    if (repeats_previous(inputs, i) || !input.defined() ||
        !input.unsafeGetTensorImpl()->autograd_meta())
      continue;
    TORCH_CHECK_NOT_IMPLEMENTED(!input._fw_grad(0).defined(),
                                "embmods operators do not support forward-mode gradients");
    needed |= input.requires_grad();
  }
  return needed && c10::GradMode::is_enabled();
}

bool is_unwatched(TensorList tensors) {
  return c10::default_included_set.has_all(c10::impl::tls_local_dispatch_key_set().included_) &&
         std::all_of(tensors.begin(), tensors.end(), is_plain_on_cpu) && !needs_gradient(tensors);
}

void record_backward(const char* name, TensorList inputs, TensorList outputs, TensorList saved,
                     Backward backward) {
  const auto node = make_node<BackwardNode>(name, inputs, saved, std::move(backward));
  for (const Tensor& output : outputs) {
    const bool differentiable =
        output.defined() && (output.is_floating_point() || output.is_complex());
    autograd::set_history(differentiable ? output : Tensor(), node);
  }
}

}  // namespace embmods
