#pragma once

#include "runtime/torch.h"

namespace embmods {

// A list of tensors that something else keeps alive. Taking a count on a tensor that Python knows
// costs a turn of Python's lock, and so does dropping it.
class BorrowedTensors {
 public:
  BorrowedTensors() = default;
  BorrowedTensors(const BorrowedTensors&) = delete;
  ~BorrowedTensors() { tensors_.set_size(0); }  // Drops no count.

  C10_ALWAYS_INLINE void push_back(const Tensor& tensor) {
    using Pointer = c10::intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>;
    if (tensors_.size() == tensors_.capacity()) reserve(2 * tensors_.size());
    new (tensors_.end()) Tensor(Pointer::reclaim(tensor.unsafeGetTensorImpl()));
    tensors_.set_size(tensors_.size() + 1);
  }

  // For a tensor that nothing else keeps.
  void push_back(Tensor&& tensor) { push_back(owned_.emplace_back(std::move(tensor))); }

  void reserve(size_t count) { tensors_.reserve(count); }
  size_t size() const { return tensors_.size(); }
  operator TensorList() const { return tensors_; }

 private:
  c10::SmallVector<Tensor, 32> tensors_;
  Tensors owned_;
};

}  // namespace embmods
