#include <cuda_runtime.h>

#include <string>

#include "common/kernel.h"

namespace embmods {

const char* cuda_build() {
  static const std::string text = [] {
    std::string words = "CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
                        std::to_string(CUDART_VERSION % 1000 / 10) + " for";
    for (int architecture : {__CUDA_ARCH_LIST__})
      words += " sm_" + std::to_string(architecture / 10);
    return words + " and, through PTX, later GPUs";
  }();
  return text.c_str();
}

}  // namespace embmods
