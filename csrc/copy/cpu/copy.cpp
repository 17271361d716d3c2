// Runs a CopyPlan on the CPU: threads share the bytes evenly, and work in tiles of a few rows.
#include "copy/cpu/rows.h"
#include "copy/plan.h"

namespace embmods {
namespace {

constexpr int64_t kMaxTileRows = 256;
constexpr int64_t kMinTileRows = 8;
constexpr int64_t kTileBytes = 16 << 10;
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

// Sums into `to` itself where its type will do, else into a buffer that stays in the cache.
template <class To, class Total, class SourceOf>
void sum_rows(Destination to, const Term* terms, int32_t num_terms, SourceOf source_of,
              int64_t rows, int64_t width) {
  const auto sum_into = [&](Destination totals, int64_t row, int64_t column, int64_t height,
                            int64_t count) {
    for (int32_t t = 0; t < num_terms; ++t) {
      with_float(terms[t].dtype, [&](auto type) {
        using From = decltype(type);
        const Source from = source_of(terms[t]).from(row).shifted(column * sizeof(From));
        if (t == 0) return convert_rows<Total, From, false>(totals, from, height, count);
        convert_rows<Total, From, true>(totals, from, height, count);
      });
    }
  };
  if constexpr (std::is_same_v<To, Total>) {
    sum_into(to, 0, 0, rows, width);
  } else {
    constexpr int64_t capacity = 2048;
    alignas(kCacheLine) char buffer[capacity * sizeof(Total)];
    for (int64_t column = 0; column < width; column += capacity) {
      const int64_t count = lesser(capacity, width - column);
      const Destination totals{buffer, count * int64_t{sizeof(Total)}};
      for (int64_t row = 0, height; row < rows; row += height) {
        height = lesser(capacity / count, rows - row);
        sum_into(totals, row, column, height, count);
        convert_rows<To, Total, false>(to.from(row).shifted(column * sizeof(To)), totals, height,
                                       count);
      }
    }
  }
}

// Writes `runs` runs of a segment, whose sources `source_of(term)` locates.
template <class SourceOf>
void write_runs(const Segment& segment, const Term* terms, Destination to, SourceOf source_of,
                int64_t runs) {
  const int64_t width = segment.width;
  if (segment.num_terms == 0) return zero_rows(to, runs, width);
  if (segment.dtype == Dtype::byte) return move_rows(to, source_of(terms[0]), runs, width);
  with_float(segment.dtype, [&](auto type) {
    using To = decltype(type);
    if (segment.num_terms == 1) {
      with_float(terms[0].dtype, [&](auto from) {
        convert_rows<To, decltype(from), false>(to, source_of(terms[0]), runs, width);
      });
    } else if (segment.sums_in_double) {
      sum_rows<To, double>(to, terms, segment.num_terms, source_of, runs, width);
    } else {
      sum_rows<To, Sum<To>>(to, terms, segment.num_terms, source_of, runs, width);
    }
  });
}

bool write_tile(const Segment& segment, const Term* terms, int64_t first, int64_t rows) {
  int64_t storage[kMaxTileRows];
  const int64_t* offsets = nullptr;
  if (segment.index.data) {
    const uint64_t stride = segment.num_terms ? terms[0].row_stride : 0;
    const bool ok = with_ints(segment.index, [&](auto index) {
      bool bad = false;
      for (int64_t r = 0; r < rows; ++r) {
        const int64_t row = index[first + r];
        bad |= !in_range(row, segment.index_limit);
        storage[r] = row * stride;
      }
      return !bad;
    });
    if (!ok) return false;
    offsets = storage;
  }
  const Destination to{segment.data + first * segment.row_stride, segment.row_stride};
  const auto rows_of = [&](const Term& term) {
    return Source{term.data + (offsets ? 0 : first * term.row_stride), term.row_stride, offsets};
  };
  const bool transposed =
      segment.num_terms > 0 && !offsets && terms->block_stride > terms->row_stride;
  if (segment.blocks < kMinTileRows || transposed) {
    for (int64_t b = 0; b < segment.blocks; ++b) {
      const auto block_of = [&](const Term& t) { return rows_of(t).shifted(b * t.block_stride); };
      write_runs(segment, terms, to.shifted(b * segment.block_stride), block_of, rows);
    }
  } else {
    for (int64_t r = 0; r < rows; ++r) {
      const auto row_of = [&](const Term& t) { return Source{rows_of(t)[r], t.block_stride}; };
      write_runs(segment, terms, {to[r], segment.block_stride}, row_of, segment.blocks);
    }
  }
  return true;
}

bool write_band(const CopyPlan& plan, Band band, int64_t first, int64_t end) {
  const int64_t tile = clamped(kTileBytes / band.row_cost, kMinTileRows, kMaxTileRows);
  for (; first < end; first += tile) {
    for (const Segment* segment = band.begin; segment != band.end; ++segment) {
      const Term* terms = plan.terms.data() + segment->first_term;
      if (!write_tile(*segment, terms, first, lesser(tile, end - first))) return false;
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
  const Segment* const limit = plan.segments.data() + plan.segments.size();
  return all_shares(shares, [&](int64_t share) {
    // A share takes the rows whose work starts inside its part of the total.
    const int64_t from = share_start(total, share, shares);
    const int64_t to = share_start(total, share + 1, shares);
    const Segment* next = plan.segments.data();
    for (int64_t done = 0; next != limit && done < to;) {
      const Band band = band_at(next, limit);
      const int64_t rows = next->rows;
      const auto row_at = [&](int64_t cost) {
        if (cost <= done) return int64_t{0};
        return cost >= done + rows * band.row_cost ? rows : divide_up(cost - done, band.row_cost);
      };
      if (!write_band(plan, band, row_at(from), row_at(to))) return false;
      done += rows * band.row_cost;
      next = band.end;
    }
    return true;
  });
}

}  // namespace embmods
