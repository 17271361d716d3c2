// Runs a RowPlan on the CPU: threads share the rows, and make all passes over a few at a time.
#include <memory>

#include "common/floats.h"
#include "common/streaming.h"
#include "copy/row_plan.h"

namespace embmods {
namespace {

// What a move costs, in bytes that could be copied meanwhile.
constexpr int64_t kMoveCost = 8;
// Rows that share the reading of each move. Beyond the cache, long rows go faster one by one.
constexpr int64_t kRowsTogether = 4;
constexpr int64_t kTileBytes = 4096;  // What a pass over a tile writes, on average.
constexpr int64_t kBytesAhead = 2048;

// A place, from some row on.
struct Run {
  char* data;
  int64_t stride;

  EMBMODS_SHARED Run at(int64_t offset) const { return {data + offset, stride}; }
  EMBMODS_SHARED char* operator[](int64_t row) const { return data + row * stride; }
  EMBMODS_SHARED void fetch(int64_t first, int64_t rows) const {
    for (int64_t r = 0; r < rows; ++r) {
      prefetch_run(reinterpret_cast<uintptr_t>(data) + (first + r) * stride, 1);
    }
  }
};

struct Tile {
  const int32_t* numbers;
  const Matrix* matrices;
  Run* sources;  // Room for where each stands in the current row.
  int64_t first, end;
  int64_t rows_ahead;  // Of what is fetched meanwhile; 0 for nothing.
  bool together;
};

// The kinds of move. `term(t)` is where a term lies.
template <int64_t size>
struct Copy {
  static constexpr int32_t kSourceBytes = size;
  static constexpr bool kSums = false;

  template <class Term>
  static EMBMODS_SHARED void run(char* to, Term term, int64_t) {
    move<size>(to, term(0));
  }
};

template <class To, class From, int64_t size, bool sums>
struct Convert {
  static constexpr int32_t kSourceBytes = size * sizeof(From);
  static constexpr bool kSums = sums;

  template <class Term>
  static EMBMODS_SHARED void run(char* to, Term term, int64_t num_terms) {
    using Total = Sum<To>;
    constexpr int64_t bytes = size * sizeof(Total);
    constexpr int64_t lanes =
        bytes < 16 ? 1 : (bytes < kVectorBytes ? bytes : kVectorBytes) / sizeof(Total);
#pragma GCC unroll 1
    for (int64_t i = 0; i < size; i += lanes) {
      const auto values = [&](int64_t t) {
        return load_as<Total, From, lanes>(term(t) + i * sizeof(From));
      };
      auto totals = values(0);
      for (int64_t t = 1; sums && t < num_terms; ++t) totals += values(t);
      store_as<To, Total, lanes>(to + i * sizeof(To), totals);
    }
  }
};

template <class Move, bool one_source, int64_t rows>
EMBMODS_SHARED void write_rows(const Pass& pass, const Tile& tile, int64_t row) {
  const int64_t num_terms = Move::kSums ? pass.num_terms : 1, step = 1 + 2 * num_terms;
  const auto start_of = [&](int32_t matrix) {
    const Matrix& m = tile.matrices[matrix];
    return Run{m.data + row * m.row_stride, m.row_stride};
  };
  const Run target = start_of(pass.output), source = start_of(pass.first_source);
  for (int32_t s = pass.first_source; !one_source && s <= pass.last_source; ++s)
    tile.sources[s] = start_of(s);
  const auto run_at = [&](const int32_t* place) {
    return (one_source ? source : tile.sources[place[0]]).at(place[1]);
  };
  const int32_t *move = tile.numbers + pass.first_move, *end = tile.numbers + pass.first_fetch;
  const auto write = [&] {
    const Run to = target.at(move[0]), from = run_at(move + 1);
    for (int64_t r = 0; r < rows; ++r) {
      const auto term = [&](int64_t t) { return t == 0 ? from[r] : run_at(move + 1 + 2 * t)[r]; };
      Move::run(to[r], term, num_terms);
    }
    move += step;
  };
  auto fetch = [&, place = end]() mutable {
    for (int64_t t = 0; t < num_terms; ++t, place += 2) run_at(place).fetch(tile.rows_ahead, rows);
    target.at(move[0]).fetch(tile.rows_ahead, rows);
  };
  constexpr int64_t batch = moves_per_fetch(Move::kSourceBytes);
  while (end - move >= batch * step) {
    if (tile.rows_ahead) fetch();
#pragma GCC unroll 4
    for (int64_t i = 0; i < batch; ++i) write();
  }
  if (batch == 1 || move == end) return;
  if (tile.rows_ahead) fetch();
  while (move != end) write();
}

using Step = void (*)(const Pass& pass, const Tile& tile);

template <class Move, bool one_source = false>
[[gnu::flatten]] void write_tile(const Pass& given_pass, const Tile& given_tile) {
  // Copies, which the compiler need not read again after each write.
  const Pass pass = given_pass;
  const Tile tile = given_tile;
  int64_t row = tile.first;
  if constexpr (!Move::kSums) {
    for (; tile.together && row + kRowsTogether <= tile.end; row += kRowsTogether) {
      write_rows<Move, one_source, kRowsTogether>(pass, tile, row);
    }
  }
  for (; row < tile.end; ++row) write_rows<Move, one_source, 1>(pass, tile, row);
}

template <int64_t largest, class Body>
Step with_size(int64_t size, Body body) {
  if constexpr (largest > 1) {
    if (size < largest) return with_size<largest / 2>(size, body);
  }
  return body(Lanes<largest>());
}

template <class Move>
Step copy_step(const Pass& pass) {
  return pass.first_source < pass.last_source ? write_tile<Move> : write_tile<Move, true>;
}

template <class To, class From>
Step convert_step(const Pass& pass) {
  return with_size<kLargestSum>(pass.size, [&]<int64_t size>(Lanes<size>) -> Step {
    if constexpr (!std::is_same_v<To, From>) {
      if (pass.num_terms == 1) return write_tile<Convert<To, From, size, false>>;
    }
    return write_tile<Convert<To, From, size, true>>;
  });
}

Step step_for(const Pass& pass) {
  if (pass.to == Dtype::byte) {
    return with_size<kLargestCopy>(
        pass.size, [&]<int64_t size>(Lanes<size>) { return copy_step<Copy<size>>(pass); });
  }
  return with_float(pass.to, [&]<class To>(To) {
    if (pass.from == pass.to) return convert_step<To, To>(pass);
    return with_float(pass.from, [&]<class From>(From) -> Step {
      if constexpr (sizeof(To) + sizeof(From) == 6) return convert_step<To, From>(pass);
      return nullptr;  // No program has other casts.
    });
  });
}

}  // namespace

template <>
bool run<kTarget>(const RowPlan& plan, Services&) {
  const RowProgram& program = plan.program;
  if (program.passes.empty()) return true;
  const int64_t bytes = plan.rows * program.row_bytes;
  const int64_t shares =
      lesser(plan.rows, threads_for(bytes + plan.rows * program.num_moves * kMoveCost));
  const int64_t pass_bytes = divide_up(program.row_bytes, program.passes.size());
  const bool in_cache = bytes <= shares * kCachedBytes;
  const bool together =
      in_cache || program.row_bytes < 12 * program.num_moves || pass_bytes < 2 * kCacheLine;
  const int64_t unit = together ? kRowsTogether : 1;
  const int64_t tile_rows = unit * divide_up(kTileBytes, unit * pass_bytes);
  const int64_t rows_ahead = in_cache ? 0 : greater(divide_up(kBytesAhead, pass_bytes), unit);
  return all_shares(shares, [&](int64_t share) {
    Run few[16];
    const auto many =
        program.num_sources > 16 ? std::make_unique<Run[]>(program.num_sources) : nullptr;
    Tile tile{
        program.numbers.data(), plan.matrices, many ? many.get() : few, 0, 0, rows_ahead, together};
    const int64_t end = share_start(plan.rows, share + 1, shares);
    for (tile.first = share_start(plan.rows, share, shares); tile.first < end;
         tile.first = tile.end) {
      tile.end = lesser(tile.first + tile_rows, end);
      for (const Pass& pass : program.passes) step_for(pass)(pass, tile);
    }
    return true;
  });
}

}  // namespace embmods
