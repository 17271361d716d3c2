// Finds and names the fault that the combining kernel reported.
#include "combine/combine.h"
#include "runtime/launch.h"

namespace embmods {
namespace {

void check_fits(int64_t value, const char* what, Name name, int64_t position) {
  TORCH_CHECK_VALUE(fits_int32(value), what, name, "[", position, "] is ", value,
                    ", which does not fit int32, expected index_dtype=torch.int64");
}

void check_offsets(const CombinedFeature& feature, const CombinedOutput& output, Name name,
                   Name ids) {
  for (int64_t b = 0; b < feature.num_entries; ++b) {
    const int64_t offset = feature.bags[b], previous = b > 0 ? feature.bags[b - 1] : 0;
    TORCH_CHECK_VALUE(b > 0 || offset == 0, name, "[0] is ", offset,
                      ", expected the offsets of feature ", name.position, " to start at 0");
    TORCH_CHECK_VALUE(valid_offset(offset, previous, feature.num_ids), name, "[", b, "] is ",
                      offset, ", expected an offset from ", previous, ", the one before, to ",
                      feature.num_ids, ", the number of ids in feature ", name.position);
  }
  TORCH_CHECK_VALUE(output.allow_padding || feature.used_ids() == feature.num_ids, name,
                    " ends at offset ", feature.used_ids(), ", expected ", feature.num_ids,
                    ", the length of ", ids,
                    ". The ids after it are padding, which a lookup may pool "
                    "into the last bag; pass allow_padding=True if yours stops at the last offset");
  for (int64_t b = 0; b < feature.num_bags && !output.wide; ++b) {
    const int64_t end = b + 1 < feature.num_entries ? feature.bags[b + 1] : feature.num_ids;
    check_fits(end - feature.bags[b], "the length of the bag at ", name, b);
  }
}

void check_lengths(const CombinedFeature& feature, const CombinedOutput& output, Name name,
                   Name ids) {
  int64_t sum = 0;
  for (int64_t b = 0; b < feature.num_bags; ++b) {
    const int64_t size = feature.bags[b];
    if (!output.wide) check_fits(size, "", name, b);
    if (!output.check_lengths) continue;
    TORCH_CHECK_VALUE(valid_length(size, feature.num_ids), name, "[", b, "] is ", size,
                      ", expected a length from 0 to ", feature.num_ids,
                      ", the number of ids in feature ", name.position);
    sum += size;
  }
  TORCH_CHECK_VALUE(!output.check_lengths || sum == feature.num_ids, "the lengths in ", name,
                    " sum to ", sum, ", expected ", feature.num_ids, ", the length of ", ids);
}

}  // namespace

void explain_combine_fault(const CombinePlan& plan, const CombineSettings& settings) {
  for (int64_t f = 0; f < length(plan.features); ++f) {
    const CombinedFeature& feature = plan.features[f];
    const Name ids(settings.indices_name, f);
    const auto check_bags = plan.output.offsets_in ? check_offsets : check_lengths;
    check_bags(feature, plan.output, {settings.bags_name, f}, ids);
    for (int64_t i = 0; i < feature.num_ids && !plan.output.wide; ++i) {
      check_fits(feature.ids[i], "", ids, i);
    }
  }
  fail_on_changed_data();
}

}  // namespace embmods
