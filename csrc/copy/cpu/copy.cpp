// Runs a CopyPlan on the CPU: threads share the bytes evenly, and work in tiles of a few rows.
#include "copy/cpu/steps.h"

namespace embmods {
namespace {

constexpr int64_t kMaxTileRows = 256;
constexpr int64_t kMinTileRows = 8;
constexpr int64_t kTileBytes = 16 << 10;
// Outputs this large would only push each other out of the cache.
constexpr int64_t kStreamFrom = 16 << 20;
constexpr int64_t kMaxBandBytes = 256 << 10;
// What handling a run costs, in bytes that could be copied meanwhile.
constexpr int64_t kRunCost = 16;

// Neighbouring segments that fill parts of the same rows. Running them together, tile by tile,
// touches each cache line once.
struct Band {
  const Segment* begin;
  const Segment* end;
  int64_t row_cost;
};

int64_t row_cost(const Segment& segment) {
  return (row_bytes(segment) + segment.blocks * kRunCost) * greater(segment.num_terms, 1);
}

Band band_at(const Segment* begin, const Segment* limit) {
  Band band{begin, begin + 1, row_cost(*begin)};
  while (band.end != limit && band.row_cost < kMaxBandBytes && in_one_band(*begin, *band.end)) {
    band.row_cost += row_cost(*band.end++);
  }
  return band;
}

bool fills_lines(const Segment& segment) {
  const int64_t bits =
      reinterpret_cast<intptr_t>(segment.data) | segment.row_stride | segment.width;
  return segment.dtype == Dtype::byte && segment.num_terms == 1 && segment.blocks == 1 &&
         bits % kCacheLine == 0;
}

bool write_band(const CopyPlan& plan, Band band, int64_t first, int64_t end, bool stream) {
  const int64_t count = band.end - band.begin;
  const int64_t tile =
      count == 1 ? end - first
                 : clamped<int64_t>(kTileBytes / band.row_cost, kMinTileRows, kMaxTileRows);
  const auto terms_of = [&](const Segment& s) { return plan.terms.data() + s.first_term; };
  const auto choose = [&](const Segment& s) -> Step {
    if (stream && fills_lines(s))
      return s.index.data ? move_step<Streamed, true> : move_step<Streamed, false>;
    return step_for(s, terms_of(s));
  };
  if (end - first <= tile) {
    for (const Segment* s = band.begin; s != band.end && first < end; ++s) {
      if (!choose(*s)(*s, terms_of(*s), first, end - first)) return false;
    }
    return true;
  }
  std::vector<Step> steps(count);
  for (int64_t i = 0; i < count; ++i) steps[i] = choose(band.begin[i]);
  for (; first < end; first += tile) {
    const int64_t rows = lesser(tile, end - first);
    for (int64_t i = 0; i < count; ++i) {
      if (!steps[i](band.begin[i], terms_of(band.begin[i]), first, rows)) return false;
    }
  }
  return true;
}

}  // namespace

template <>
bool run<kTarget>(const CopyPlan& plan, Services&) {
  int64_t total = 0;
  for (const Segment& segment : plan.segments) total += segment.rows * row_cost(segment);
  const int64_t shares = threads_for(total);
  const bool stream = total >= kStreamFrom;
  const Segment* const limit = plan.segments.data() + plan.segments.size();
  return all_shares(shares, [&](int64_t share) {
    // A share takes the rows whose work starts inside its part of the total.
    const int64_t from = share_start(total, share, shares);
    const int64_t to = share_start(total, share + 1, shares);
    const Segment* next = plan.segments.data();
    bool ok = true;
    for (int64_t done = 0; ok && next != limit && done < to;) {
      const Band band = band_at(next, limit);
      const int64_t rows = next->rows;
      const auto row_at = [&](int64_t cost) {
        if (cost <= done) return int64_t{0};
        return cost >= done + rows * band.row_cost ? rows : divide_up(cost - done, band.row_cost);
      };
      ok = write_band(plan, band, row_at(from), row_at(to), stream);
      done += rows * band.row_cost;
      next = band.end;
    }
    if (stream) finish_streaming();
    return ok;
  });
}

}  // namespace embmods
