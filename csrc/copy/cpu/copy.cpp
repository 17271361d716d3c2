// Runs a CopyPlan on the CPU: threads share the bytes evenly, and work in tiles of a few rows.
#include <algorithm>
#include <optional>

#include "copy/cpu/bands.h"
#include "copy/cpu/prefetch.h"
#include "copy/cpu/staging.h"
#include "copy/cpu/steps.h"

namespace embmods {
namespace {

// Whether streaming a segment by itself leaves few cache lines written in part.
bool streams_alone(const Segment& s) {
  const int64_t bits = reinterpret_cast<intptr_t>(s.data) | s.row_stride | s.width;
  return s.dtype == Dtype::byte && s.num_terms == 1 && s.blocks == 1 &&
         (bits % kCacheLine == 0 || s.width >= 32 * kCacheLine);
}

bool write_tiles(const Band& band, const Term* terms, int64_t first, int64_t end, bool stream) {
  const int64_t tile = tile_rows(band);
  std::vector<Segment> segments(band.begin, band.end);
  const auto in_one_block = [](const Segment& segment) { return segment.blocks == 1; };
  const bool directly = stream && std::all_of(band.begin, band.end, streams_alone);
  std::optional<Staging> staging;
  if (stream && !directly && band.row_bytes <= 2 * kMaxBandBytes && band.row_bytes > 0 &&
      std::all_of(band.begin, band.end, in_one_block)) {
    staging.emplace(segments, band.row_bytes, tile);
  }
  std::vector<std::pair<Step, const Segment*>> steps;
  steps.reserve(segments.size());
  const bool beyond_cache = band.row_bytes * (end - first) > kCachedBytes;
  TilePrefetcher ahead;
  for (const Segment& segment : segments) {
    const Term* own = terms + segment.first_term;
    steps.emplace_back(directly ? streaming_step_for(segment) : step_for(segment, own), &segment);
    if (stream || beyond_cache) ahead.add_sources(segment, own);
    if (!stream && beyond_cache) ahead.add_target(segment);
  }
  const int64_t fetched_in_step = divide_up(ahead.finish() * tile, steps.size());
  for (; first < end; first += tile) {
    const int64_t rows = lesser(tile, end - first);
    ahead.start(first + tile, lesser(first + 2 * tile, end));
    for (const auto& [step, segment] : steps) {
      if (fetched_in_step > 0) ahead.fetch(fetched_in_step);
      char* to = segment->data + (staging ? 0 : first * segment->row_stride);
      if (!step(*segment, terms + segment->first_term, to, first, rows)) return false;
    }
    if (staging) staging->flush(first, rows);
  }
  return true;
}

bool write_band(const Band& band, const Term* terms, int64_t first, int64_t end, bool stream) {
  if (first == end) return true;
  if (stream || (band.end - band.begin > 1 && end - first > tile_rows(band))) {
    return write_tiles(band, terms, first, end, stream);
  }
  return std::all_of(band.begin, band.end, [&](const Segment& segment) {
    const Term* own = terms + segment.first_term;
    char* to = segment.data + first * segment.row_stride;
    return step_for(segment, own)(segment, own, to, first, end - first);
  });
}

}  // namespace

template <>
bool run<kTarget>(const CopyPlan& plan, Services&) {
  int64_t total = 0, bytes = 0;
  for (const Segment& segment : plan.segments) {
    total += segment.rows * row_cost(segment);
    bytes += segment.rows * row_bytes(segment);
  }
  const int64_t shares = threads_for(total);
  const bool stream = worth_streaming(bytes, shares);
  const Segment* const limit = plan.segments.data() + plan.segments.size();
  return all_shares(shares, [&](int64_t share) {
    // A share takes the rows whose work starts inside its part of the total.
    const int64_t from = share_start(total, share, shares);
    const int64_t to = share_start(total, share + 1, shares);
    const Segment* next = plan.segments.data();
    bool ok = true;
    for (int64_t done = 0; ok && next != limit && done < to;) {
      const Band band = band_at(next, limit, plan.terms.data());
      const int64_t rows = next->rows;
      const auto row_at = [&](int64_t cost) {
        if (cost <= done) return int64_t{0};
        return cost >= done + rows * band.row_cost ? rows : divide_up(cost - done, band.row_cost);
      };
      ok = write_band(band, plan.terms.data(), row_at(from), row_at(to), stream);
      done += rows * band.row_cost;
      next = band.end;
    }
    if (stream) finish_streaming();
    return ok;
  });
}

}  // namespace embmods
