// Turns the routes between matrices into moves of a few fixed sizes, which run with no branches.
#include "copy/row_program.h"

#include <bit>

#include "copy/cells.h"
#include "runtime/launch.h"

namespace embmods {
namespace {

// Threads share a program's work by rows, and a row should stay in a core's cache.
constexpr int64_t kMaxRowBytes = 1 << 20;

struct Place {
  int32_t matrix, offset;
  auto operator<=>(const Place&) const = default;
};

constexpr Place kZeros{0, 0};

struct Kind {
  Dtype to, from;
  int32_t num_terms;
  bool operator==(const Kind&) const = default;
};

// Neighbouring columns of an output that come from neighbouring columns.
struct Piece {
  Kind kind;
  int32_t target;  // In bytes.
  int32_t width;   // In elements of the kind.
  c10::SmallVector<Place, 2> terms;

  int32_t target_at(int32_t i) const { return target + i * size_of(kind.to); }
  Place term_at(int32_t t, int32_t i) const {
    if (terms[t] == kZeros) return kZeros;
    return {terms[t].matrix, static_cast<int32_t>(terms[t].offset + i * size_of(kind.from))};
  }
};

// The size of move that gets through the pieces soonest. Beyond 16 bytes, more and more moves cross
// a cache line, unless the pieces are made of whole ones.
int32_t best_size(const std::vector<Piece>& pieces, Kind kind) {
  int32_t best = 1;
  int64_t least_cost = std::numeric_limits<int64_t>::max();
  for (int32_t size = 1; size <= (kind.to == Dtype::byte ? kLargestCopy : kLargestSum); size *= 2) {
    int64_t moves = 0, uneven = 0;
    for (const Piece& piece : pieces) {
      if (piece.kind == kind) moves += (piece.width + size - 1) >> std::countr_zero<uint32_t>(size);
      uneven |= piece.width & (size - 1);
    }
    const int64_t cost = moves * (uneven ? 32 + size * size_of(kind.to) * 2 / 3 : 32);
    if (cost < least_cost) std::tie(best, least_cost) = std::pair(size, cost);
  }
  return best;
}

class Programmer {
 public:
  explicit Programmer(TensorList inputs) : inputs_(inputs) {
    for (int64_t i = 0; i < length(inputs); ++i) {
      if (!repeats_previous(inputs, i))
        row_bytes_.push_back(inputs[i].size(1) * inputs[i].element_size());
      matrix_of_input_.push_back(length(row_bytes_) - 1);
    }
    program.num_sources = length(row_bytes_);
    fits = *std::max_element(row_bytes_.begin(), row_bytes_.end()) < 1 << 30;
  }

  void add_output(const Routing::Output& output, const Boxes& boxes) {
    const IntArrayRef shape = c10::asIntArrayRefUnchecked(output.shape);
    row_bytes_.push_back(shape[1] * c10::elementSize(output.dtype));
    program.row_bytes += row_bytes_.back();
    fits = fits && program.row_bytes <= kMaxRowBytes;
    if (!fits || shape[1] == 0) return;
    pieces_.clear();
    CellSweep(shape, [&](IntArrayRef start, IntArrayRef size, const Boxes& covering) {
      add_piece(output, start[1], size[1], covering);
    }).sweep(boxes);
    if (fits) add_passes();
  }

  RowProgram program;
  bool fits;

 private:
  struct Draft {
    Kind kind;
    int32_t size;
    std::vector<int32_t> moves;
    std::vector<Place> sources;
  };

  void add_piece(const Routing::Output& output, int64_t start, int64_t width, const Boxes& boxes) {
    const ScalarType to = output.dtype;
    const ScalarType from = boxes.empty() ? to : inputs_[boxes[0].input()].scalar_type();
    const bool copies = boxes.size() <= 1 && from == to && from == output.promoted;
    const bool converts = is_float(from) && is_float(output.promoted) && is_float(to) &&
                          (from == to || c10::elementSize(from) + c10::elementSize(to) == 6);
    fits = fits && (copies || (converts && length(boxes) <= kMaxTerms));
    Piece piece{
        copies ? Kind{Dtype::byte, Dtype::byte, 1}
               : Kind{kernel_dtype(to), kernel_dtype(from), static_cast<int32_t>(boxes.size())},
        static_cast<int32_t>(start * c10::elementSize(to)),
        static_cast<int32_t>(copies ? width * c10::elementSize(to) : width),
        {}};
    if (boxes.empty()) piece.terms.push_back(kZeros);
    for (Box box : boxes) {
      fits = fits && inputs_[box.input()].scalar_type() == from;
      const int64_t column = box.input_start(1) + start - box.output_start(1);
      piece.terms.push_back(
          {matrix_of_input_[box.input()], static_cast<int32_t>(column * c10::elementSize(from))});
    }
    bool continues = fits && !pieces_.empty() && pieces_.back().kind == piece.kind;
    for (int32_t t = 0; continues && t < piece.kind.num_terms; ++t) {
      continues = pieces_.back().term_at(t, pieces_.back().width) == piece.terms[t];
    }
    if (continues) {
      pieces_.back().width += piece.width;
    } else {
      pieces_.push_back(std::move(piece));
    }
  }

  // Only the first pass may write past a piece, as all others come after it.
  void add_passes() {
    const auto is_single = [](const Piece& piece) { return piece.kind.num_terms == 1; };
    const auto single = std::find_if(pieces_.begin(), pieces_.end(), is_single);
    const Kind first = (single == pieces_.end() ? pieces_[0] : *single).kind;
    const int32_t first_size = best_size(pieces_, first);
    std::vector<Draft> drafts{{first, first_size, {}, {}}};
    for (const Piece& piece : pieces_) {
      const bool is_first = piece.kind == first;
      const int32_t largest = is_first                       ? first_size
                              : piece.kind.to == Dtype::byte ? kLargestCopy
                                                             : kLargestSum;
      const int32_t size = is_first && stays_in_rows(piece, largest)
                               ? largest
                               : std::min<int32_t>(largest, std::bit_floor<uint32_t>(piece.width));
      auto draft = std::find_if(drafts.begin(), drafts.end(), [&](const Draft& d) {
        return d.kind == piece.kind && d.size == size;
      });
      if (draft == drafts.end()) draft = drafts.insert(draft, {piece.kind, size, {}, {}});
      for (int32_t done = 0; done < piece.width; done += size) {
        const int32_t at = std::min(done, std::max(piece.width - size, 0));
        draft->moves.push_back(piece.target_at(at));
        for (int32_t t = 0; t < piece.kind.num_terms; ++t) {
          const Place term = draft->sources.emplace_back(piece.term_at(t, at));
          draft->moves.insert(draft->moves.end(), {term.matrix, term.offset});
        }
      }
    }
    program.num_pieces += length(pieces_);
    for (Draft& draft : drafts) {
      if (!draft.moves.empty()) add_pass(draft);
    }
  }

  bool stays_in_rows(const Piece& piece, int32_t size) const {
    bool stays = piece.target_at(size) <= row_bytes_.back();
    for (int32_t t = 0; t < piece.kind.num_terms; ++t) {
      stays &= piece.term_at(t, size).offset <= row_bytes_[piece.terms[t].matrix];
    }
    return stays;
  }

  void add_pass(Draft& draft) {
    const auto [to, from, num_terms] = draft.kind;
    std::vector<Place>& sources = draft.sources;
    std::vector<int32_t>& numbers = program.numbers;
    std::sort(sources.begin(), sources.end());
    program.passes.push_back({to, from, draft.size, num_terms,
                              static_cast<int32_t>(row_bytes_.size() - 1), sources[0].matrix,
                              sources.back().matrix, static_cast<int32_t>(numbers.size()),
                              static_cast<int32_t>(numbers.size() + draft.moves.size())});
    numbers.insert(numbers.end(), draft.moves.begin(), draft.moves.end());
    const int64_t batch = moves_per_fetch(draft.size * size_of(from));
    for (int64_t i = 0; i < divide_up(length(sources), batch * num_terms) * num_terms; ++i) {
      const Place place = sources[std::min(i * batch, length(sources) - 1)];
      numbers.insert(numbers.end(), {place.matrix, place.offset});
    }
    program.num_moves += sources.size();
  }

  TensorList inputs_;
  std::vector<int32_t> matrix_of_input_;
  std::vector<int64_t> row_bytes_{0};  // Of each matrix so far.
  std::vector<Piece> pieces_;          // Of the last output.
};

}  // namespace

std::optional<RowProgram> program_rows(TensorList inputs, const Routing& routing) {
  const std::vector<Boxes> boxes = boxes_by_output(routing);
  Programmer programmer(inputs);
  for (size_t o = 0; o < boxes.size(); ++o) programmer.add_output(routing.outputs[o], boxes[o]);
  if (!programmer.fits) return {};
  return std::move(programmer.program);
}

}  // namespace embmods
