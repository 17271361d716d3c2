// The arguments that all calibration operators share: logits, their segments and the bins.
#pragma once

#include "calibrate/plan.h"
#include "runtime/checks.h"

namespace embmods {

using OptionalTensor = std::optional<Tensor>;

// Bin ids and knot numbers are int32 inside the kernels.
constexpr int64_t kMaxTableSize = int64_t{1} << 28;

struct Binning {
  const OptionalTensor& boundaries;
  SymInt num_bins;
  SymInt num_segments;
  double positive_weight;
  bool even_in_logit;
  double span = 1;  // The range of p that even bins share.
};

class Batch {
 public:
  // `as_fbgemm` accepts surplus table entries, lengths and values, and rounds as FBGEMM does.
  Batch(const Tensor& logits, const OptionalTensor& segment_value,
        const OptionalTensor& segment_lengths, const Binning& binning, bool as_fbgemm);

  void check_float64(const Tensor& table, Name name);
  // A float64 table with an entry for each bin of each segment.
  void check_table(const Tensor& table, Name name);
  void check_one_for_each_logit(const Tensor& tensor, Name name);

  // The tensor as a 1-D or contiguous one, which lives as long as the batch.
  Tensor flat(const Tensor& tensor);
  const double* dense_doubles(const Tensor& tensor);

  // Throws if the segment lengths or the boundaries, on the CPU, hold a fault.
  void explain_fault() const;

  Arguments arguments;
  // Filled on real devices only.
  Examples examples{};
  Bins bins{};

 private:
  SymInt count_;
  SymInt table_size_;
  bool as_fbgemm_;
  c10::SmallVector<Tensor, 4> copies_;
};

}  // namespace embmods
