// Cautious tests for shared memory: false means that there is none.
#pragma once

#include "runtime/torch.h"

namespace embmods {

// Elements are distinct if each dimension steps over all that those with smaller strides span.
inline bool may_overlap_itself(const Tensor& tensor) {
  if (tensor.numel() == 0) return false;
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> axes;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.sizes()[d] > 1) axes.emplace_back(tensor.strides()[d], tensor.sizes()[d]);
  }
  std::sort(axes.begin(), axes.end());
  int64_t span = 1;
  for (const auto& [stride, size] : axes) {
    if (stride < span) return true;
    span += (size - 1) * stride;
  }
  return false;
}

// The bytes from a tensor's first element to past its last, leaving out the dimensions that step
// by whole periods. A period of 0 leaves none out.
inline int64_t span_within(const Tensor& tensor, int64_t period) {
  int64_t span = tensor.element_size();
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    const int64_t step = tensor.strides()[d] * tensor.element_size();
    if (period == 0 || step % period != 0) span += (tensor.sizes()[d] - 1) * step;
  }
  return span;
}

// Two tensors are apart if their addresses are, outright or modulo a stride of either: that is how
// different columns of one buffer interleave.
inline bool may_overlap(const Tensor& a, const Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const int64_t distance = reinterpret_cast<intptr_t>(b.const_data_ptr()) -
                           reinterpret_cast<intptr_t>(a.const_data_ptr());
  if (distance >= span_within(a, 0) || -distance >= span_within(b, 0)) return false;
  for (const Tensor* tensor : {&a, &b}) {
    for (int64_t stride : tensor->strides()) {
      const int64_t period = stride * tensor->element_size();
      if (period == 0) continue;
      const int64_t gap = (distance % period + period) % period;
      if (gap >= span_within(a, period) && gap + span_within(b, period) <= period) return false;
    }
  }
  return true;
}

}  // namespace embmods
