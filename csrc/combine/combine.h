#pragma once

#include "combine/plan.h"
#include "runtime/checks.h"
#include "runtime/operator.h"

namespace embmods {

using Combined = std::tuple<Tensor, Tensor, Tensor>;

inline const Operator<Combined(TensorList, TensorList, TensorList, IntArrayRef, std::string_view,
                               std::string_view, IntArrayRef, std::optional<SymInt>,
                               std::optional<ScalarType>, bool, bool)>
    combine_op("embmods::combine_tbe_inputs");

struct CombineSettings {
  bool offsets_in;
  bool offsets_out;
  std::optional<SymInt> batch_size;
  std::optional<ScalarType> index_dtype;
  bool allow_padding = false;
  bool check_lengths = true;
  // What messages call the two lists.
  const char* indices_name = "indices";
  const char* bags_name = "bags";
};

// `weights[i]` belongs to feature `weighted[i]`. The last result is empty where there are none.
Combined combine(TensorList indices, TensorList bags, TensorList weights, IntArrayRef weighted,
                 c10::ArrayRef<bool> include_last_offsets, const CombineSettings& settings);

// Throws for the first fault in the data of a plan on the CPU.
[[noreturn]] void explain_combine_fault(const CombinePlan& plan, const CombineSettings& settings);

// Combines other ids with the same bags and no weights.
using Recombine = std::function<Combined(TensorList ids, TensorList saved)>;

// Records the backward of the combined weights. Where padding may have moved them, `recombine`
// tells where to; it gets `saved` back.
void record_weights(TensorList indices, TensorList weights, IntArrayRef weighted,
                    const Tensor& combined, TensorList saved, Recombine recombine);

}  // namespace embmods
