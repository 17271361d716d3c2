// Registering operators, calling them through the dispatcher, and recording their backward.
#pragma once

#include "runtime/direct_call.h"

// AOTInductor passes None for an empty list. Every list argument is unboxed here, so each of our
// operators accepts that, at no cost to other calls.
template <class T, bool allow_deprecated>
struct c10::impl::ivalue_to_arg<std::vector<T>, allow_deprecated> final {
  static std::vector<T> call(c10::IValue& list) {
    return list.isNone() ? std::vector<T>() : std::move(list).to<std::vector<T>>();
  }
};

namespace embmods {

template <class Kernel>
void define_for(torch::Library& library, std::initializer_list<c10::DispatchKey> keys,
                const char* schema, Kernel* kernel, torch::CppFunction autograd) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
  const std::string name(schema, std::strchr(schema, '('));
  for (c10::DispatchKey key : keys) library.impl(name.c_str(), torch::dispatch(key, kernel));
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd, std::move(autograd)));
  add_direct_call(name, kernel);
}

// Defines an operator whose one kernel serves every device: it checks, allocates and, except on
// the meta device, launches. The composite key catches calls with no tensors, and other devices.
template <class Kernel>
void define(torch::Library& library, const char* schema, Kernel* kernel,
            torch::CppFunction autograd) {
  using Key = c10::DispatchKey;
  define_for(library, {Key::CPU, Key::CUDA, Key::Meta, Key::CompositeExplicitAutograd}, schema,
             kernel, std::move(autograd));
}

template <class Kernel>
void define(torch::Library& library, const char* schema, Kernel* kernel, Kernel* autograd) {
  define(library, schema, kernel, torch::CppFunction(autograd));
}

// Defines an operator that only calls others, and so inherits their devices and gradients.
template <class Adapter>
void define_adapter(torch::Library& library, const char* schema, Adapter* adapter) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
  const std::string name(schema, std::strchr(schema, '('));
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, adapter));
  add_direct_call(name, adapter);
}

// One of our operators, called through the dispatcher so that autograd and tracers see it.
template <class Signature>
class Operator {
 public:
  constexpr explicit Operator(const char* name) : name_(name) {}

  template <class... Args>
  auto operator()(Args&&... args) const {
    std::call_once(found_, [&] {
      handle_ = c10::Dispatcher::singleton().findSchemaOrThrow(name_, "").typed<Signature>();
    });
    return handle_->call(std::forward<Args>(args)...);
  }

  template <class... Args>
  auto below_autograd(Args&&... args) const {
    at::AutoDispatchBelowADInplaceOrView guard;
    return (*this)(std::forward<Args>(args)...);
  }

 private:
  const char* name_;
  mutable std::once_flag found_;
  mutable std::optional<c10::TypedOperatorHandle<Signature>> handle_;
};

// Also refuses forward-mode tangents, which would otherwise be dropped silently.
bool needs_gradient(TensorList inputs);

// Whether nothing would notice if work on these tensors went past the dispatcher: no tracer, no
// transform, and no autograd.
bool is_unwatched(TensorList tensors);

struct BackwardCall {
  const Tensors& grads;  // One for each output; undefined where it did not reach the loss.
  const Tensors& saved;
  const std::vector<bool>& needed;  // One for each input.
};

// Returns one gradient for each input. Undefined stands for none.
using Backward = std::function<Tensors(const BackwardCall&)>;

// Connects the outputs to the inputs. Undefined and integer outputs stay out of the graph.
// A plain node is much cheaper for each tensor than torch::autograd::Function is.
void record_backward(const char* name, TensorList inputs, TensorList outputs, TensorList saved,
                     Backward backward);

}  // namespace embmods
