// Every torch header that the operators use. The build compiles this file once, ahead of them.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/TensorUtils.h>
#include <ATen/Version.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/real.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

namespace embmods {

using at::IntArrayRef;
using at::ScalarType;
using at::Tensor;
using at::TensorList;
using c10::SymInt;
using c10::SymIntArrayRef;
using Tensors = std::vector<Tensor>;

template <class Container>
int64_t length(const Container& container) {
  return static_cast<int64_t>(container.size());
}

// Slices of one tensor mostly come in a row, and need only be looked at once.
inline bool repeats_previous(TensorList inputs, int64_t i) {
  return i > 0 && inputs[i].is_same(inputs[i - 1]);
}

}  // namespace embmods
