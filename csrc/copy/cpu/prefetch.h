// A tile is read and written in the order of its segments, which the processor cannot foresee. So
// while one tile runs, the memory of the next is fetched in the order of its addresses.
#pragma once

#include <vector>

#include "common/streaming.h"
#include "copy/plan.h"

namespace embmods {
namespace {

class TilePrefetcher {
 public:
  void add_sources(const Segment& segment, const Term* terms) {
    if (segment.index.data) return;
    for (int32_t t = 0; t < segment.num_terms; ++t) add_side(segment, terms[t]);
  }

  void add_target(const Segment& segment) { add_side(segment, segment); }

  // Returns the bytes to fetch for each row. Fetching a thinly used region would cost more than it
  // saves.
  int64_t finish() {
    std::erase_if(regions_,
                  [](const Region& r) { return r.end - r.begin > 2 * r.used + 2 * kCacheLine; });
    int64_t bytes = 0;
    for (Region& region : regions_) {
      if (region.end - region.begin + kCacheLine > region.row_stride)
        region.end = region.begin + region.row_stride;
      bytes += region.end - region.begin;
    }
    return bytes;
  }

  void start(int64_t first_row, int64_t end_row) {
    first_row_ = row_ = first_row;
    end_row_ = end_row;
    region_ = first_row < end_row ? 0 : regions_.size();
    at_ = stop_ = credit_ = 0;
  }

  EMBMODS_SHARED void fetch(int64_t bytes) {
    credit_ += bytes;
    while (credit_ > 0 && (at_ < stop_ || next_run())) {
      const int64_t lines = (lesser(stop_ - at_, credit_) + kCacheLine - 1) & -kCacheLine;
      prefetch_run(at_, lines);
      at_ += lines;
      credit_ -= lines;
    }
  }

 private:
  static constexpr int64_t kRecentRegions = 8;

  struct Region {
    int64_t begin, end;  // Addresses in the first row.
    int64_t row_stride;
    int64_t used;  // Bytes of each row.
  };

  template <class Side>
  void add_side(const Segment& segment, const Side& side) {
    const auto begin = reinterpret_cast<intptr_t>(side.data);
    const int64_t bytes = segment.width * size_of(side.dtype);
    if (segment.blocks == 1 && side.row_stride > 0)
      add({begin, begin + bytes, side.row_stride, bytes});
  }

  // Parts of the rows of one tensor are fetched together.
  void add(const Region& part) {
    const int64_t count = regions_.size();
    for (int64_t r = count - 1; r >= greater<int64_t>(count - kRecentRegions, 0); --r) {
      Region& region = regions_[r];
      const int64_t begin = lesser(region.begin, part.begin), end = greater(region.end, part.end);
      if (region.row_stride != part.row_stride || end - begin > part.row_stride) continue;
      region = {begin, end, part.row_stride, region.used + part.used};
      return;
    }
    regions_.push_back(part);
  }

  bool next_run() {
    if (region_ == regions_.size()) return false;
    const Region& region = regions_[region_];
    const int64_t width = region.end - region.begin;
    const int64_t rows = width == region.row_stride ? end_row_ - row_ : 1;
    at_ = (region.begin + row_ * region.row_stride) & -kCacheLine;
    row_ += rows;
    stop_ = region.end + (row_ - 1) * region.row_stride;
    if (row_ == end_row_) {
      row_ = first_row_;
      ++region_;
    }
    return true;
  }

  std::vector<Region> regions_;
  size_t region_ = 0;
  int64_t first_row_ = 0, end_row_ = 0, row_ = 0, at_ = 0, stop_ = 0, credit_ = 0;
};

}  // namespace
}  // namespace embmods
