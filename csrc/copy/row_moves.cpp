// Cuts pieces into moves of a few fixed sizes, which run with no branches.
#include <bit>

#include "copy/pieces.h"

namespace embmods {
namespace {

int32_t largest_size(Piece::Kind kind) {
  return kind.to == Dtype::byte ? kLargestCopy : kLargestSum;
}

// The size that gets through the pieces of a kind soonest. Larger moves cross a cache line more
// often, unless the pieces are made of whole ones.
int32_t best_size(c10::ArrayRef<Piece> pieces, Piece::Kind kind) {
  int32_t best = 1;
  int64_t least_cost = std::numeric_limits<int64_t>::max();
  for (int32_t log = 0, size = 1; size <= largest_size(kind); ++log, size *= 2) {
    int64_t moves = 0, uneven = 0;
    for (const Piece& piece : pieces) {
      if (piece.kind == kind) moves += (piece.width + size - 1) >> log;
      uneven |= piece.width & (size - 1);
    }
    const int64_t cost = moves * (48 + (uneven ? size * size_of(kind.to) : 0));
    if (cost < least_cost) std::tie(best, least_cost) = std::pair(size, cost);
  }
  return best;
}

bool stays_in_rows(const Piece& piece, int32_t size, IntArrayRef row_bytes) {
  bool stays = piece.target_at(size) <= row_bytes.back();
  for (int32_t t = 0; t < piece.kind.num_terms; ++t) {
    stays &= piece.term_at(t, size).offset <= row_bytes[piece.terms[t].matrix];
  }
  return stays;
}

struct Draft {
  Piece::Kind kind;
  int32_t size;
  std::vector<int32_t> moves;
  std::vector<Place> sources;

  // The last move overlaps the one before it.
  void add(const Piece& piece) {
    for (int32_t done = 0; done < piece.width; done += size) {
      const int32_t at = std::min(done, std::max(piece.width - size, 0));
      moves.push_back(piece.target_at(at));
      for (int32_t t = 0; t < kind.num_terms; ++t) {
        const Place term = sources.emplace_back(piece.term_at(t, at));
        moves.push_back(term.matrix);
        moves.push_back(term.offset);
      }
    }
  }

  void finish(RowProgram& program, int32_t output) {
    std::vector<int32_t>& numbers = program.numbers;
    std::sort(sources.begin(), sources.end());
    program.passes.push_back({kind.to, kind.from, size, kind.num_terms, output, sources[0].matrix,
                              sources.back().matrix, static_cast<int32_t>(numbers.size()),
                              static_cast<int32_t>(numbers.size() + moves.size())});
    numbers.insert(numbers.end(), moves.begin(), moves.end());
    const int64_t count = length(sources), batch = moves_per_fetch(size * size_of(kind.from));
    for (int64_t i = 0; i < divide_up(count, batch * kind.num_terms) * kind.num_terms; ++i) {
      const Place place = sources[std::min(i * batch, count - 1)];
      numbers.push_back(place.matrix);
      numbers.push_back(place.offset);
    }
    program.num_moves += count;
  }
};

}  // namespace

// Only the first pass may write past a piece, as all others come after it. A piece that it cannot
// take gets moves no larger than itself.
void add_moves(RowProgram& program, c10::ArrayRef<Piece> pieces, IntArrayRef row_bytes) {
  const auto is_single = [](const Piece& piece) { return piece.kind.num_terms == 1; };
  const auto single = std::find_if(pieces.begin(), pieces.end(), is_single);
  const Piece::Kind first = (single == pieces.end() ? pieces[0] : *single).kind;
  std::vector<Draft> drafts{{first, best_size(pieces, first), {}, {}}};
  for (const Piece& piece : pieces) {
    int32_t size = piece.kind == first ? drafts[0].size : largest_size(piece.kind);
    if (piece.kind != first || !stays_in_rows(piece, size, row_bytes)) {
      size = std::min<int32_t>(size, std::bit_floor<uint32_t>(piece.width));
    }
    const auto fits = [&](const Draft& draft) {
      return draft.kind == piece.kind && draft.size == size;
    };
    auto draft = std::find_if(drafts.begin(), drafts.end(), fits);
    if (draft == drafts.end()) draft = drafts.insert(draft, {piece.kind, size, {}, {}});
    draft->add(piece);
  }
  for (Draft& draft : drafts) {
    if (!draft.moves.empty()) draft.finish(program, length(row_bytes) - 1);
  }
}

}  // namespace embmods
