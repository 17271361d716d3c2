// Only whole cache lines can be streamed past the cache. So a tile of narrow or unaligned segments
// is put together in a small buffer, and streamed from there.
#pragma once

#include <memory>
#include <vector>

#include "common/streaming.h"
#include "copy/plan.h"

namespace embmods {
namespace {

class Staging {
 public:
  // Points the segments, which have one block each, at a buffer for `tile` rows.
  Staging(std::vector<Segment>& segments, int64_t bytes_in_row, int64_t tile)
      : buffer_(new char[bytes_in_row * tile]) {
    char* unused = buffer_.get();
    for (auto first = segments.begin(), end = first; first != segments.end(); first = end) {
      Stretch stretch{first->data, first->row_stride, unused, 0};
      for (; end != segments.end() && stretch.goes_on_with(*end); ++end) {
        end->data = unused + stretch.bytes;
        stretch.bytes += row_bytes(*end);
      }
      for (; first != end; ++first) first->row_stride = stretch.bytes;
      unused += stretch.bytes * tile;
      stretches_.push_back(stretch);
    }
  }

  void flush(int64_t first_row, int64_t rows) const {
    for (const Stretch& stretch : stretches_) {
      const int64_t together = stretch.bytes == stretch.row_stride ? rows : 1;
      for (int64_t r = 0; r < rows; r += together) {
        stream_run(stretch.data + (first_row + r) * stretch.row_stride,
                   stretch.staged + r * stretch.bytes, together * stretch.bytes);
      }
    }
  }

 private:
  // Segments that lie side by side in their output.
  struct Stretch {
    char* data;
    int64_t row_stride;
    const char* staged;
    int64_t bytes;

    bool goes_on_with(const Segment& next) const {
      return next.data == data + bytes && next.row_stride == row_stride;
    }
  };

  std::unique_ptr<char[]> buffer_;
  std::vector<Stretch> stretches_;
};

}  // namespace
}  // namespace embmods
