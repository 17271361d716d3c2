// Cuts a plan into bands of segments, and those into tiles of rows.
#pragma once

#include <cstdlib>

#include "common/cpu.h"
#include "copy/plan.h"

namespace embmods {
namespace {

constexpr int64_t kMinBandBytes = 256;
constexpr int64_t kMaxBandBytes = 256 << 10;
constexpr int64_t kTileBytes = 16 << 10;
constexpr int64_t kStepBytes = 256;
constexpr int64_t kNarrowTileRows = 8;
// What handling a run costs, in bytes that could be copied meanwhile.
constexpr int64_t kRunCost = 16;

// Neighbouring segments that fill parts of the same rows. Running them together, tile by tile,
// touches each cache line once.
struct Band {
  const Segment* begin;
  const Segment* end;
  int64_t row_bytes;
  int64_t row_cost;
};

inline int64_t row_cost(const Segment& segment) {
  return (row_bytes(segment) + segment.blocks * kRunCost) * greater(segment.num_terms, 1);
}

// Counts the tensors that a band touches, which it tells by their rows.
class TensorCount {
 public:
  void add(const Segment& segment, const Term* terms) {
    add(segment.data, segment.row_stride);
    if (segment.index.data) {
      ++indexed_;
    } else if (segment.num_terms > 0) {
      add(terms->data, terms->row_stride);
    }
  }

  // More of them at once are more than the processor's prefetcher and page tables keep up with.
  bool are_many() const { return count_ + indexed_ >= kMany; }

 private:
  static constexpr int64_t kMany = 20;

  void add(const char* data, int64_t stride) {
    const auto address = reinterpret_cast<intptr_t>(data);
    for (int64_t i = 0; i < count_; ++i) {
      if (strides_[i] == stride && std::abs(address - addresses_[i]) <= stride) return;
    }
    if (count_ == kMany) return;
    addresses_[count_] = address;
    strides_[count_++] = stride;
  }

  int64_t count_ = 0, indexed_ = 0;
  int64_t addresses_[kMany], strides_[kMany];
};

// Whether two segments read narrow parts of rows that are alike, as when a tensor is split.
inline bool read_one_band(const Segment& a, const Segment& b, const Term* terms) {
  const auto stride = [&](const Segment& s) {
    const bool narrow = s.num_terms > 0 && !s.index.data && row_bytes(s) < kMinBandBytes;
    return narrow && terms[s.first_term].row_stride > 4 * row_bytes(s)
               ? terms[s.first_term].row_stride
               : 0;
  };
  return a.rows == b.rows && stride(a) != 0 && stride(a) == stride(b);
}

inline Band band_at(const Segment* begin, const Segment* limit, const Term* terms) {
  Band band{begin, begin, 0, 0};
  TensorCount tensors;
  do {
    if (begin->rows > kNarrowTileRows) tensors.add(*band.end, terms + band.end->first_term);
    band.row_bytes += row_bytes(*band.end);
    band.row_cost += row_cost(*band.end++);
  } while (band.end != limit &&
           (in_one_band(*begin, *band.end) || read_one_band(*begin, *band.end, terms)) &&
           band.row_bytes < (tensors.are_many() ? kMinBandBytes : kMaxBandBytes));
  return band;
}

// Few rows keep the accesses nearly in order, and in the first cache; but a step should move
// enough to be worth its call. Indexed rows are in no order anyway.
inline int64_t tile_rows(const Band& band) {
  const int64_t bytes = band.row_bytes + 1, count = band.end - band.begin;
  if (band.begin->index.data && count > 1) {
    return clamped<int64_t>(kTileBytes / bytes, 2 * kNarrowTileRows, 256);
  }
  return greater(kTileBytes / bytes,
                 clamped<int64_t>(kStepBytes * count / bytes, 1, kNarrowTileRows));
}

}  // namespace
}  // namespace embmods
