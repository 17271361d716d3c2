// Argument checks. They take symbolic sizes, so real and shape-only calls share them.
#pragma once

#include "runtime/torch.h"

namespace embmods {

// An argument, or an entry of a list argument, as messages name it.
struct Name {
  Name(const char* argument, int64_t position = -1) : argument(argument), position(position) {}
  const char* argument;
  int64_t position;
};

inline std::ostream& operator<<(std::ostream& out, Name name) {
  out << name.argument;
  return name.position < 0 ? out : out << '[' << name.position << ']';
}

// A dtype as Python spells it.
inline std::string spelled(ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

// Whether sizes are plain numbers. SymInt's own comparisons cost a call into torch, which shows
// where they are made for each of a thousand inputs.
template <class... Sizes>
C10_ALWAYS_INLINE bool are_plain(const Sizes&... sizes) {
  return (!sizes.is_heap_allocated() && ...);
}

// On sizes that tracing does not know yet, these three defer the check to run time.
C10_ALWAYS_INLINE bool same_size(const SymInt& a, const SymInt& b) {
  if (are_plain(a, b)) return a.as_int_unchecked() == b.as_int_unchecked();
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

C10_ALWAYS_INLINE bool at_most(const SymInt& a, const SymInt& b) {
  if (are_plain(a, b)) return a.as_int_unchecked() <= b.as_int_unchecked();
  return a.sym_le(b).expect_true(__FILE__, __LINE__);
}

inline bool same_shape(SymIntArrayRef a, SymIntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const SymInt& x, const SymInt& y) { return same_size(x, y); });
}

// No tensor is longer, and sums of a few such sizes stay far from overflow.
constexpr int64_t kMaxSize = int64_t{1} << 56;

// For a size given as an argument, or a running sum of sizes.
C10_ALWAYS_INLINE void check_size(int64_t size, Name name) {
  TORCH_CHECK_VALUE(size >= 0 && size <= kMaxSize, name, " is ", size,
                    ", expected a size from 0 to 2**56");
}

C10_ALWAYS_INLINE void check_size(const SymInt& size, Name name) {
  if (are_plain(size)) return check_size(size.as_int_unchecked(), name);
  if (const auto number = size.maybe_as_int()) check_size(*number, name);
}

// Adds a size to a running sum of sizes, and checks both.
C10_ALWAYS_INLINE void add_size(SymInt& sum, const SymInt& size, Name name) {
  check_size(size, name);
  if (are_plain(sum, size)) {
    sum = SymInt(SymInt::UNCHECKED, sum.as_int_unchecked() + size.as_int_unchecked());
  } else {
    sum += size;
  }
  check_size(sum, name);
}

// As sym_size, for a dimension that is known to exist, and with no call into torch.
C10_ALWAYS_INLINE const SymInt& size_at(const Tensor& tensor, int64_t dim) {
  return tensor.sym_sizes()[dim];
}

// For two sizes that check_size has passed.
inline SymInt checked_product(const SymInt& a, const SymInt& b) {
  if (are_plain(a, b) && (a.as_int_unchecked() | b.as_int_unchecked()) < 1 << 28) {
    return a.as_int_unchecked() * b.as_int_unchecked();
  }
  TORCH_CHECK_VALUE(a.is_symbolic() || b.is_symbolic() || b == 0 || a <= kMaxSize / b, a, " x ", b,
                    " elements are too many, expected at most 2**56");
  return a * b;
}

inline void check_count(int64_t count, const char* name, int64_t expected, const char* other) {
  TORCH_CHECK_VALUE(count == expected, name, " has ", count, " entries, expected ", expected,
                    ", as ", other, " has");
}

// For a flat list that `counts` cuts into parts.
inline void check_parts(IntArrayRef counts, const char* name, int64_t total, const char* whole) {
  int64_t sum = 0;
  for (int64_t i = 0; i < length(counts); ++i) {
    TORCH_CHECK_VALUE(counts[i] >= 0 && counts[i] <= total, Name(name, i), " is ", counts[i],
                      ", expected 0 to ", total, ", the length of ", whole);
    sum += counts[i];
  }
  TORCH_CHECK_VALUE(sum == total, name, " sums to ", sum, ", expected ", total, ", the length of ",
                    whole);
}

inline void check_rank(const Tensor& tensor, Name name, int64_t rank) {
  TORCH_CHECK_VALUE(tensor.dim() == rank, name, " has ", tensor.dim(), " dimensions, expected ",
                    rank);
}

inline int64_t checked_dim(int64_t dim, Name name, int64_t rank) {
  TORCH_CHECK_INDEX(dim >= -rank && dim < rank, name, " is ", dim, ", expected one in [", -rank,
                    ", ", rank, ") for tensors of ", rank, " dimensions");
  return dim < 0 ? dim + rank : dim;
}

inline bool is_float(ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
         dtype == at::kDouble;
}

// Whether a tensor is on the CPU, and no subclass, transform or lazy view stands before its data.
C10_ALWAYS_INLINE bool is_plain_on_cpu(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain{Key::CPU, Key::ADInplaceOrView, Key::AutogradCPU,
                                       Key::AutocastCPU};
  const uint64_t keys = tensor.key_set().raw_repr();
  return (keys & ~kPlain.raw_repr()) == 0 && tensor.key_set().has(Key::CPU);
}

// Checks the tensors of one call, which must be ordinary ones on the device of the first.
class Arguments {
 public:
  C10_ALWAYS_INLINE void check(const Tensor& tensor, Name name) {
    if (!on_cpu_ || !is_plain_on_cpu(tensor)) check_closely(tensor, name);
  }

  void check_ints(const Tensor& tensor, Name name) {
    check(tensor, name);
    TORCH_CHECK_TYPE(tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt, name,
                     " is ", spelled(tensor.scalar_type()),
                     ", expected torch.int32 or torch.int64");
  }

  void check_int_list(const Tensor& tensor, Name name) {
    check_ints(tensor, name);
    check_rank(tensor, name, 1);
  }

  void check_floats(const Tensor& tensor, Name name) {
    check(tensor, name);
    TORCH_CHECK_TYPE(is_float(tensor.scalar_type()), name, " is ", spelled(tensor.scalar_type()),
                     ", expected float16, bfloat16, float32 or float64");
  }

  at::Device device() const { return device_.value_or(at::kCPU); }

 private:
  C10_NOINLINE void check_closely(const Tensor& tensor, Name name) {
    TORCH_CHECK_TYPE(tensor.defined(), name, " is None, expected a tensor");
    TORCH_CHECK_TYPE(
        tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(), name,
        " is a sparse, nested or quantized tensor, expected a dense one");
    if (!device_) {
      device_ = tensor.device();
      on_cpu_ = device_->is_cpu();
      first_ = name;
    }
    TORCH_CHECK_VALUE(tensor.device() == *device_, name, " is on ", tensor.device(), ", expected ",
                      *device_, ", where ", first_, " is");
  }

  std::optional<at::Device> device_;
  bool on_cpu_ = false;
  Name first_{""};
};

// The dtype that torch.cat gives. `Undefined` starts a running promotion.
inline ScalarType promoted(ScalarType so_far, ScalarType next) {
  return so_far == next || so_far == ScalarType::Undefined ? next : c10::promoteTypes(so_far, next);
}

}  // namespace embmods
