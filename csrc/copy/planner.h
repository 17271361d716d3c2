// Turns copies and sums between windows of any rank into segments, and runs them.
#pragma once

#include "copy/plan.h"
#include "runtime/checks.h"

namespace embmods {

// A place in a tensor, without the cost of making a view. Strides are in elements.
struct Window {
  Window(char* data, const int64_t* strides, ScalarType dtype)
      : data(data), strides(strides), element_size(c10::elementSize(dtype)), dtype(dtype) {}

  static Window reading(const Tensor& tensor) {
    return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())), tensor.strides().data(),
            tensor.scalar_type()};
  }

  static Window writing(const Tensor& tensor) {
    return {static_cast<char*>(tensor.mutable_data_ptr()), tensor.strides().data(),
            tensor.scalar_type()};
  }

  int64_t byte_stride(int64_t dim) const { return strides[dim] * element_size; }
  void advance(int64_t dim, int64_t steps) { data += steps * byte_stride(dim); }

  char* data;
  const int64_t* strides;
  int32_t element_size;
  ScalarType dtype;
};

// Whether kernels convert between the two. Any other cast is left to torch.
inline bool kernels_convert(ScalarType from, ScalarType to) {
  return from == to || (is_float(from) && is_float(to));
}

// The dtype in which kernels can sum `dtype`: itself, or float32 for the 8-bit floats.
ScalarType summable(ScalarType dtype);

// Returns the tensor, copied only if need be, with all dimensions from `first_dense` on contiguous.
// Rows that repeat by a stride of 0, as in the gradient of a sum, are stored once.
Tensor with_dense_rows(const Tensor& tensor, int64_t first_dense);

class CopyPlanner {
 public:
  CopyPlanner(at::Device device, int64_t expected_segments);

  // target = the sum of the terms, over `shape`. Windows need to last only for this call.
  void add(const Window& target, c10::ArrayRef<Window> terms, IntArrayRef shape);

  // target[r] = source[index[r]], for a source of `source_rows` rows.
  void add_indexed(const Window& target, const Window& source, IntArrayRef shape, Ints index,
                   int64_t source_rows);

  // Keeps a tensor that the plan reads alive until it has run.
  Tensor keep(Tensor tensor) { return temporaries_.emplace_back(std::move(tensor)); }

  // Runs what was added. Returns false if an index is out of range.
  [[nodiscard]] bool run();

 private:
  void add_window(const Window& target, c10::ArrayRef<Window> terms, IntArrayRef shape, Ints index,
                  int64_t source_rows);
  void add_segments(const Window& target, c10::ArrayRef<Window> terms, IntArrayRef shape,
                    Ints index, int64_t source_rows);
  template <class Locate>
  void add_segment(const Window& target, c10::ArrayRef<Window> terms, const Segment& extent,
                   Locate locate);
  void add_folded(const Window& target, c10::ArrayRef<Window> terms, IntArrayRef shape);
  void merge_last_segment();
  void cut_long_runs();
  void mark_cold_tables();

  at::Device device_;
  CopyPlan plan_;
  std::unique_ptr<CopyPlanner> partial_sums_;  // Runs first.
  Tensors temporaries_;
  bool ok_ = true;
};

}  // namespace embmods
