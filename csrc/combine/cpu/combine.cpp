// Runs a CombinePlan on the CPU. Checks ride along with the copies, and do not branch.
#include "combine/plan.h"
#include "common/floats.h"
#include "common/streaming.h"

namespace embmods {
namespace {

// out[i] = from[first + i]. Returns whether all fit.
template <class Out>
bool copy_ints(Out* __restrict out, const Ints& from, int64_t first, int64_t count) {
  return with_ints(from, [&](auto in) {
    uint64_t high_bits = 0;
    for (int64_t i = 0; i < count; ++i) {
      const auto value = in[first + i];
      if constexpr (sizeof(Out) < sizeof(value)) {
        high_bits |= (static_cast<uint64_t>(value) + (uint64_t{1} << 31)) >> 32;
      }
      out[i] = static_cast<Out>(value);
    }
    return high_bits == 0;
  });
}

// Calls fill(to, first, count) to write out[0:end - begin] from values [begin, end) of `source`.
// To stream them, it does so through a small buffer.
template <class T, class Source, class Fill>
void write_values(T* out, const Source& source, int64_t begin, int64_t end, bool stream,
                  Fill fill) {
  if (!stream) return fill(out, begin, end - begin);
  constexpr int64_t kPiece = 512 / sizeof(T), kPiecesAhead = 4;
  alignas(kCacheLine) T buffer[kPiece];
  for (int64_t count; begin < end; begin += count, out += count) {
    count = lesser<int64_t>(kPiece - reinterpret_cast<uintptr_t>(out) % kCacheLine / sizeof(T),
                            end - begin);
    prefetch_values(source, begin + kPiecesAhead * kPiece, kPiece);
    fill(buffer, begin, count);
    stream_run(reinterpret_cast<char*>(out), reinterpret_cast<char*>(buffer), count * sizeof(T));
  }
}

// Moves ids[begin:end] of a feature, and their weights, to position `to` of the output.
template <class Out>
bool move_ids(const CombinedOutput& output, const CombinedFeature& feature, const Floats& weights,
              int64_t begin, int64_t end, int64_t to, bool stream) {
  if (begin >= end) return true;
  const auto move_weights = [&]<class Weight>(Weight* all) {
    write_values(all + to, weights, begin, end, stream,
                 [&](Weight* out, int64_t first, int64_t count) {
                   if (weights.data) return read_floats(weights, first, count, out);
                   for (int64_t i = 0; i < count; ++i) out[i] = 1;
                 });
  };
  if (output.weights && output.weights_are_double) {
    move_weights(static_cast<double*>(output.weights));
  } else if (output.weights) {
    move_weights(static_cast<float*>(output.weights));
  }
  bool fit = true;
  write_values(static_cast<Out*>(output.ids) + to, feature.ids, begin, end, stream,
               [&](Out* out, int64_t first, int64_t count) {
                 fit &= copy_ints(out, feature.ids, first, count);
               });
  return fit;
}

template <class Out, class In>
bool from_offsets(const CombinedOutput& output, const CombinedFeature& feature, In in,
                  Out* __restrict out, uint64_t base) {
  const int64_t entries = feature.num_entries, bags = feature.num_bags, num_ids = feature.num_ids;
  int64_t bad = entries > 0 && in[0] != 0;
  for (int64_t b = 1; b < entries; ++b) bad |= !valid_offset(in[b], in[b - 1], num_ids);
  if (bad || (!output.allow_padding && feature.used_ids() != num_ids)) return false;
  if (output.offsets_out) {
    for (int64_t b = 0; b < bags; ++b) out[b] = static_cast<Out>(base + in[b]);
    return true;
  }
  for (int64_t b = 0; b + 1 < bags; ++b) out[b] = static_cast<Out>(in[b + 1] - in[b]);
  if (bags > 0) out[bags - 1] = static_cast<Out>(num_ids - in[bags - 1]);
  if (output.wide || fits_int32(num_ids)) return true;
  for (int64_t b = 0; b < bags; ++b)
    bad |= !fits_int32((b + 1 < bags ? in[b + 1] : num_ids) - in[b]);
  return !bad;
}

template <class Out, class In>
bool from_lengths(const CombinedOutput& output, const CombinedFeature& feature, In in,
                  Out* __restrict out, uint64_t base) {
  const int64_t bags = feature.num_bags, num_ids = feature.num_ids;
  if (output.check_lengths) {
    uint64_t sum = 0;
    int64_t bad = 0;
    for (int64_t b = 0; b < bags; ++b) {
      bad |= !valid_length(in[b], num_ids);
      sum += in[b];
    }
    if (bad || sum != static_cast<uint64_t>(num_ids)) return false;
  }
  if (!output.offsets_out) return copy_ints(out, feature.bags, 0, bags);
  for (int64_t b = 0; b < bags; ++b) {
    out[b] = static_cast<Out>(base);
    base += in[b];
  }
  return true;
}

template <class Out>
bool write_bags(const CombinedOutput& output, const CombinedFeature& feature, int64_t used_before,
                int64_t used) {
  Out* out = static_cast<Out*>(output.bags) + feature.first_bag;
  const Out empty_bag = output.offsets_out ? static_cast<Out>(used_before + used) : 0;
  for (int64_t b = feature.num_bags; b < feature.out_bags; ++b) out[b] = empty_bag;
  return with_ints(feature.bags, [&](auto in) {
    return output.offsets_in ? from_offsets(output, feature, in, out, used_before)
                             : from_lengths(output, feature, in, out, used_before);
  });
}

template <class Out>
bool combine(const CombinePlan& plan) {
  const CombinedOutput& output = plan.output;
  // Read once, so that all threads agree on where things go.
  std::vector<int64_t> used_by_feature;
  int64_t used_in_all = output.num_ids;
  if (output.allow_padding) {
    for (const CombinedFeature& feature : plan.features) {
      used_by_feature.push_back(feature.used_ids());
      used_in_all -= feature.num_ids - used_by_feature.back();
    }
  }
  if (output.offsets_out) static_cast<Out*>(output.bags)[output.num_bags] = used_in_all;
  const int64_t id_bytes = sizeof(Out) + (output.weights ? sizeof(float) : 0);
  const int64_t shares = threads_for(output.num_ids * id_bytes + 2 * output.num_bags * sizeof(Out));
  const bool stream = worth_streaming(output.num_ids * id_bytes, shares);
  // Each share takes an equal part of all ids, and the features whose bags start in its part.
  return all_shares(shares, [&](int64_t share) {
    const int64_t first_id = share_start(output.num_ids, share, shares);
    const int64_t end_id = share_start(output.num_ids, share + 1, shares);
    const int64_t first_bag = share_start(output.num_bags + 1, share, shares);
    const int64_t end_bag = share_start(output.num_bags + 1, share + 1, shares);
    bool ok = true;
    int64_t used_before = 0;
    for (size_t f = 0; f < plan.features.size(); ++f) {
      const CombinedFeature& feature = plan.features[f];
      const int64_t used = output.allow_padding ? used_by_feature[f] : feature.num_ids;
      const int64_t begin = greater<int64_t>(first_id - feature.first_id, 0);
      const int64_t end = lesser(end_id - feature.first_id, feature.num_ids);
      ok &= move_ids<Out>(output, feature, feature.weights, begin, lesser(end, used),
                          used_before + begin, stream);
      const int64_t padding = greater(begin, used);
      ok &=
          move_ids<Out>(output, feature, {}, padding, end,
                        padding_start(feature, used_before, used_in_all) + padding - used, stream);
      if (feature.first_bag >= first_bag && feature.first_bag < end_bag) {
        ok &= write_bags<Out>(output, feature, used_before, used);
      }
      used_before += used;
    }
    if (stream) finish_streaming();
    return ok;
  });
}

}  // namespace

template <>
bool run<kTarget>(const CombinePlan& plan, Services&) {
  return plan.output.wide ? combine<int64_t>(plan) : combine<int32_t>(plan);
}

}  // namespace embmods
