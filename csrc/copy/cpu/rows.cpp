// Runs a RowPlan on the CPU: threads share the rows, and make all passes over a few at a time.
#include <memory>

#include "common/floats.h"
#include "copy/cpu/row_tile.h"

namespace embmods {
namespace {

// What a move costs, in bytes that could be copied meanwhile.
constexpr int64_t kMoveCost = 8;
constexpr int64_t kTileBytes = 4096;  // What a pass over a tile writes, on average.
constexpr int64_t kBytesAhead = 2048;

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

template <class Move, bool one_source = false>
struct Moves {
  static constexpr bool kGoTogether = !Move::kSums;

  template <int64_t rows>
  static EMBMODS_SHARED void write(const Pass& pass, const Tile& tile, int64_t row) {
    const int64_t num_terms = Move::kSums ? pass.num_terms : 1, step = 1 + 2 * num_terms;
    const Run target = tile.start_of(pass.output, row),
              source = tile.start_of(pass.first_source, row);
    if (!one_source) tile.find_sources(pass, row);
    const auto run_at = [&](const int32_t* place) {
      return (one_source ? source : tile.sources[place[0]]).at(place[1]);
    };
    const int32_t *move = tile.numbers + pass.first_move, *end = tile.numbers + pass.end_of_moves;
    const auto make_move = [&] {
      const Run to = target.at(move[0]), from = run_at(move + 1);
      for (int64_t r = 0; r < rows; ++r) {
        const auto term = [&](int64_t t) { return t == 0 ? from[r] : run_at(move + 1 + 2 * t)[r]; };
        Move::run(to[r], term, num_terms);
      }
      move += step;
    };
    auto fetch = [&, place = end]() mutable {
      for (int64_t t = 0; t < num_terms; ++t, place += 2)
        run_at(place).fetch(tile.rows_ahead, rows);
      target.at(move[0]).fetch(tile.rows_ahead, rows);
    };
    constexpr int64_t batch = moves_per_fetch(Move::kSourceBytes);
    while (end - move >= batch * step) {
      if (tile.rows_ahead) fetch();
#pragma GCC unroll 4
      for (int64_t i = 0; i < batch; ++i) make_move();
    }
    if (batch == 1 || move == end) return;
    if (tile.rows_ahead) fetch();
    while (move != end) make_move();
  }
};

#if defined(__AVX512BW__)
struct Shuffles {
  static constexpr bool kGoTogether = true;

  template <int64_t rows>
  static EMBMODS_SHARED void write(const Pass& pass, const Tile& tile, int64_t row) {
    const Run target = tile.start_of(pass.output, row);
    tile.find_sources(pass, row);
    using Lanes = Vector<int16_t, Shuffle::kLanes>;
    const Shuffle* const end = tile.shuffles + pass.end_of_moves;
    for (const Shuffle* shuffle = tile.shuffles + pass.first_move; shuffle != end; ++shuffle) {
      Lanes vectors[Shuffle::kVectors][rows] = {};
      for (;; ++shuffle) {
        const Run from = tile.sources[shuffle->matrix].at(shuffle->offset);
        __m512i values[rows];
        for (int64_t r = 0; r < rows; ++r) values[r] = load<__m512i>(from[r]);
        if (tile.rows_ahead) from.fetch(tile.rows_ahead, rows);
        for (int64_t v = 0; v < Shuffle::kVectors; ++v) {
          const __m512i lanes = _mm512_load_si512(shuffle->lanes[v]);
          for (int64_t r = 0; r < rows; ++r) {
            const auto so_far = bits_as<__m512i>(vectors[v][r]);
            vectors[v][r] = bits_as<Lanes>(
                _mm512_mask_permutexvar_epi16(so_far, shuffle->chosen[v], lanes, values[r]));
          }
        }
        if (shuffle->is_last) break;
      }
#pragma GCC unroll 4
      for (int64_t v = 0; v < Shuffle::kVectors; ++v) {
        const Run to = target.at(shuffle->targets[v]);
        if (tile.rows_ahead) to.fetch(tile.rows_ahead, rows);
        for (int64_t r = 0; r < rows; ++r) store(to[r], vectors[v][r]);
      }
    }
  }
};
#endif

template <int64_t largest, class Body>
Step with_size(int64_t size, Body body) {
  if constexpr (largest > 1) {
    if (size < largest) return with_size<largest / 2>(size, body);
  }
  return body(Lanes<largest>());
}

template <class Move>
Step copy_step(const Pass& pass) {
  return pass.first_source < pass.last_source ? write_tile<Moves<Move>>
                                              : write_tile<Moves<Move, true>>;
}

template <class To, class From>
Step convert_step(const Pass& pass) {
  return with_size<kLargestSum>(pass.size, [&]<int64_t size>(Lanes<size>) -> Step {
    if constexpr (!std::is_same_v<To, From>) {
      if (pass.num_terms == 1) return write_tile<Moves<Convert<To, From, size, false>>>;
    }
    return write_tile<Moves<Convert<To, From, size, true>>>;
  });
}

Step step_for(const Pass& pass) {
#if defined(__AVX512BW__)
  if (pass.size == kShuffled) return write_tile<Shuffles>;
#endif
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
      in_cache || program.row_bytes < 12 * program.num_pieces || pass_bytes < 2 * kCacheLine;
  const int64_t unit = together ? kRowsTogether : 1;
  const int64_t tile_rows = unit * divide_up(kTileBytes, unit * pass_bytes);
  const int64_t rows_ahead = in_cache ? 0 : greater(divide_up(kBytesAhead, pass_bytes), unit);
  return all_shares(shares, [&](int64_t share) {
    Run few[16];
    const auto many =
        program.num_sources > 16 ? std::make_unique<Run[]>(program.num_sources) : nullptr;
    Tile tile{program.numbers.data(),
              program.shuffles.data(),
              plan.matrices,
              many ? many.get() : few,
              0,
              0,
              rows_ahead,
              together};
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
