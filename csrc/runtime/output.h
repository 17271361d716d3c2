#pragma once

#include "runtime/torch.h"

namespace embmods {

// An uninitialised contiguous tensor. On the CPU its memory comes from the buffer cache.
Tensor new_output(SymIntArrayRef sizes, ScalarType dtype, at::Device device);

}  // namespace embmods
