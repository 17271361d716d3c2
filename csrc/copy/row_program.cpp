// Finds the pieces of each output among the routes.
#include "copy/row_program.h"

#include "copy/cells.h"
#include "copy/pieces.h"
#include "runtime/launch.h"

namespace embmods {
namespace {

// Threads share a program's work by rows, and a row should stay in a core's cache.
constexpr int64_t kMaxRowBytes = 1 << 20;
// Planning a piece costs next to nothing beside copying this much.
constexpr int64_t kLongPiece = 4096;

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
    program.num_pieces += length(pieces_);
    fits = fits && program.row_bytes <= kLongPiece * program.num_pieces;
    if (fits && !add_shuffles(program, pieces_, row_bytes_))
      add_moves(program, pieces_, row_bytes_);
  }

  RowProgram program;
  bool fits;

 private:
  using Kind = Piece::Kind;

  void add_piece(const Routing::Output& output, int64_t start, int64_t width, const Boxes& boxes) {
    const ScalarType to = output.dtype;
    const ScalarType from = boxes.empty() ? to : inputs_[boxes[0].input()].scalar_type();
    const bool copies = boxes.size() <= 1 && from == to &&
                        (from == output.promoted || (is_float(from) && is_float(output.promoted)));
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
