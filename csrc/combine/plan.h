// The plan for combining features, and the rules that its CPU and CUDA kernels share.
#pragma once

#include <vector>

#include "common/element.h"

namespace embmods {

struct CombinedFeature {
  Ints ids;
  Ints bags;
  Floats weights;
  int64_t num_ids;
  int64_t num_entries;  // Of `bags`: one more than num_bags where offsets include the last.
  int64_t num_bags;
  int64_t out_bags;  // num_bags, and the empty ones that fill the batch.
  int64_t first_id;  // How many ids and output bags the features before this one have.
  int64_t first_bag;

  // For offsets: how many ids lie in a bag. The rest is padding.
  EMBMODS_SHARED int64_t used_ids() const {
    if (num_entries > num_bags) return clamped<int64_t>(bags[num_bags], 0, num_ids);
    return num_bags > 0 ? num_ids : 0;
  }
};

struct CombinedOutput {
  void* ids;
  void* bags;
  void* weights;  // Null where no feature has any.
  int64_t num_ids;
  int64_t num_bags;
  bool wide;  // int64, not int32.
  bool weights_are_double;
  bool offsets_in;
  bool offsets_out;
  bool allow_padding;
  bool check_lengths;
};

struct CombinePlan {
  CombinedOutput output;
  std::vector<CombinedFeature> features;
};

EMBMODS_SHARED bool fits_int32(int64_t value) {
  return value == static_cast<int32_t>(value);
}

EMBMODS_SHARED bool valid_offset(int64_t offset, int64_t previous, int64_t num_ids) {
  return (offset >= previous) & (offset <= num_ids);
}

EMBMODS_SHARED bool valid_length(int64_t length, int64_t num_ids) {
  return in_range(length, num_ids + 1);
}

// Where a feature's padding goes: behind all bags, and behind the padding of earlier features.
EMBMODS_SHARED int64_t padding_start(const CombinedFeature& feature, int64_t used_before,
                                     int64_t used_in_all) {
  return used_in_all + (feature.first_id - used_before);
}

}  // namespace embmods
