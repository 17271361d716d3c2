// Runs a CombinePlan on CUDA. Where positions depend on the data (padding, lengths), a first
// kernel lists the counts, and their running sums give the positions.
#include "combine/plan.h"
#include "common/cuda.h"

namespace embmods {
namespace {

constexpr int64_t kItemsPerThread = 4;

struct Feature : CombinedFeature {
  int64_t number;
  int64_t first_thread;
  int64_t threads;
};

// Lists the used ids of each feature for offsets, and the length of each output bag for lengths.
struct ListCounts {
  bool offsets_in;
  int64_t* counts;

  EMBMODS_DEVICE void operator()(int64_t thread, List<Feature> features) const {
    const Feature& feature = features.holding(thread, &Feature::first_thread);
    const int64_t first = thread - feature.first_thread;
    if (offsets_in) {
      if (first == 0) counts[feature.number] = feature.used_ids();
      return;
    }
    for (int64_t b = first; b < feature.out_bags; b += feature.threads) {
      const int64_t length = b < feature.num_bags ? feature.bags[b] : 0;
      assert(valid_length(length, feature.num_ids) && "embmods: a length is out of range");
      counts[feature.first_bag + b] = length;
    }
  }
};

struct Combine {
  CombinedOutput output;
  const int64_t* sums;
  int64_t num_features;

  EMBMODS_DEVICE void operator()(int64_t thread, List<Feature> features) const {
    const Feature& feature = features.holding(thread, &Feature::first_thread);
    const int64_t first = thread - feature.first_thread;
    int64_t used_before = feature.first_id, used = feature.num_ids, used_in_all = output.num_ids;
    if (output.allow_padding) {
      used_before = sum_before(feature.number);
      used = sums[feature.number] - used_before;
      used_in_all = sums[num_features - 1];
    }
    if (first == 0) check_ends(feature);
    if (first == 0 && feature.number == 0 && output.offsets_out) {
      store_int(output.bags, output.wide, output.num_bags, used_in_all);
    }
    const int64_t padding = padding_start(feature, used_before, used_in_all) - used;
    move_ids(feature, first, used, used_before, padding);
    for (int64_t b = first; b < feature.out_bags; b += feature.threads) {
      store_checked(output.bags, feature.first_bag + b,
                    output.offsets_in ? from_offsets(feature, b, used_before, used)
                                      : from_lengths(feature, b));
    }
  }

  EMBMODS_DEVICE int64_t sum_before(int64_t i) const { return i > 0 ? sums[i - 1] : 0; }

  EMBMODS_DEVICE void store_checked(void* ints, int64_t i, int64_t value) const {
    assert((output.wide || fits_int32(value)) &&
           "embmods: a value does not fit int32, expected index_dtype=torch.int64");
    store_int(ints, output.wide, i, value);
  }

  EMBMODS_DEVICE void check_ends(const Feature& feature) const {
    if (output.offsets_in) {
      assert((feature.num_entries == 0 || feature.bags[0] == 0) &&
             "embmods: offsets do not start at 0");
      assert((output.allow_padding || feature.used_ids() == feature.num_ids) &&
             "embmods: ids follow the last offset, and allow_padding is False");
    } else if (output.check_lengths) {
      assert(sum_before(feature.first_bag + feature.out_bags) ==
                 feature.first_id + feature.num_ids &&
             "embmods: lengths do not sum to the number of ids");
    }
  }

  EMBMODS_DEVICE void move_ids(const Feature& feature, int64_t first, int64_t used,
                               int64_t used_start, int64_t padding) const {
    int64_t ids[kItemsPerThread] = {};
    double weights[kItemsPerThread] = {};
#pragma unroll
    for (int n = 0; n < kItemsPerThread; ++n) {
      const int64_t i = first + n * feature.threads;
      if (i < feature.num_ids) ids[n] = feature.ids[i];
      weights[n] = feature.weights.data && i < used ? feature.weights[i] : 1.0;
    }
#pragma unroll
    for (int n = 0; n < kItemsPerThread; ++n) {
      const int64_t i = first + n * feature.threads;
      if (i >= feature.num_ids) return;
      const int64_t to = i + (i < used ? used_start : padding);
      store_checked(output.ids, to, ids[n]);
      if (output.weights && output.weights_are_double) {
        static_cast<double*>(output.weights)[to] = weights[n];
      } else if (output.weights) {
        static_cast<float*>(output.weights)[to] = static_cast<float>(weights[n]);
      }
    }
  }

  EMBMODS_DEVICE int64_t from_offsets(const Feature& feature, int64_t b, int64_t used_before,
                                      int64_t used) const {
    if (b >= feature.num_bags) return output.offsets_out ? used_before + used : 0;
    const int64_t start = feature.bags[b];
    const int64_t end = b + 1 < feature.num_entries ? feature.bags[b + 1] : feature.num_ids;
    assert(start >= 0 && valid_offset(end, start, feature.num_ids) &&
           "embmods: offsets fall, or pass the end of the ids");
    return output.offsets_out ? used_before + start : end - start;
  }

  EMBMODS_DEVICE int64_t from_lengths(const Feature& feature, int64_t b) const {
    if (output.offsets_out) return sum_before(feature.first_bag + b);
    return b < feature.num_bags ? feature.bags[b] : 0;
  }
};

}  // namespace

template <>
bool run<Target::cuda>(const CombinePlan& plan, Services& services) {
  const CombinedOutput& output = plan.output;
  const int64_t num_features = plan.features.size();
  std::vector<Feature> features;
  for (const CombinedFeature& feature : plan.features) {
    const int64_t items = greater<int64_t>(greater(feature.num_ids, feature.out_bags), 1);
    features.push_back(
        {feature, static_cast<int64_t>(features.size()), 0, divide_up(items, kItemsPerThread)});
  }
  const auto threads_of = [](const Feature& feature) { return feature.threads; };
  int64_t* sums = nullptr;
  if (output.offsets_in ? output.allow_padding : output.check_lengths) {
    const int64_t count = output.offsets_in ? num_features : output.num_bags;
    sums = services.scratch<int64_t>(count);
    launch_items(services, ListCounts{output.offsets_in, sums}, features, threads_of);
    services.running_sums(sums, count);
  }
  launch_items(services, Combine{output, sums, num_features}, features, threads_of);
  return true;
}

}  // namespace embmods
