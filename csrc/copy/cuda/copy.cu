// Runs a CopyPlan on CUDA. Neighbouring segments with the same number of rows form a band, whose
// packs are numbered across all of them, so that warps stay full and coalesced on narrow features.
#include "copy/cuda/packs.h"
#include "copy/plan.h"

namespace embmods {
namespace {

struct Piece {
  Segment segment;  // Its first_term counts within the launch.
  int64_t first_column;
  int64_t lanes;  // Elements in a pack.
};

struct Band {
  int64_t first_thread;
  int64_t columns;
  int64_t threads_per_column;
  int32_t first_piece;
  int32_t num_pieces;
};

// A run of no width still takes one pack, to check its index.
EMBMODS_SHARED int64_t packs_in_run(const Piece& piece) {
  return greater<int64_t>(piece.segment.width / piece.lanes, 1);
}

// Without sums and casts, the kernel needs fewer registers.
template <bool computes>
struct WriteSegments {
  EMBMODS_DEVICE void operator()(int64_t thread, List<Band> bands, List<Piece> pieces,
                                 List<Term> all_terms) const {
    const Band& band = bands.holding(thread, &Band::first_thread);
    const int64_t first_row = (thread - band.first_thread) / band.columns;
    const int64_t column = thread - band.first_thread - first_row * band.columns;
    const Piece& piece = List<Piece>{&pieces[band.first_piece], band.num_pieces}.holding(
        column, &Piece::first_column);
    const Segment& segment = piece.segment;
    const int64_t pack = column - piece.first_column;
    const int64_t block = segment.blocks > 1 ? pack / packs_in_run(piece) : 0;
    const int64_t element = (block > 0 ? pack - block * packs_in_run(piece) : pack) * piece.lanes;
    const Rows rows{first_row, band.threads_per_column, segment.rows};
    const RowMap map{segment.index, segment.index_limit};
    if (segment.width == 0) {
      for (int64_t row = rows.first; row < rows.end; row += rows.step) map.checked_at(row);
      return;
    }
    const auto start = [&](const auto& side) {
      return side.data + block * side.block_stride + element * size_of(side.dtype);
    };
    char* const to = start(segment);
    const Term* const terms = all_terms.items + segment.first_term;
    if (!computes || segment.dtype == Dtype::byte) {
      const bool zeros = segment.num_terms == 0;
      return move_packs(piece.lanes, to, segment.row_stride, zeros ? nullptr : start(terms[0]),
                        zeros ? 0 : terms[0].row_stride, rows, map);
    }
    with_totals(piece.lanes, segment.sums_in_double, [&](const auto empty) {
      using Total = typename decltype(empty)::Total;
      for (int64_t row = rows.first; row < rows.end; row += rows.step) {
        auto totals = empty;
        const int64_t source = map.checked_at(row);
        for (int32_t t = 0; t < segment.num_terms; ++t) {
          with_summand<Total>(terms[t].dtype, [&](auto type) {
            totals.template add<decltype(type)>(start(terms[t]) + source * terms[t].row_stride);
          });
        }
        with_summand<Total>(segment.dtype, [&](auto type) {
          totals.template store<decltype(type)>(to + row * segment.row_stride);
        });
      }
    });
  }
};

int64_t lanes_for(const Segment& segment, const Term* terms) {
  int64_t lanes = segment.sums_in_double ? 2 : kPackBytes / size_of(segment.dtype);
  const auto fit = [&](const auto& side) {
    const int64_t bits = address(side.data) | side.row_stride | side.block_stride;
    lanes = alignment(bits / size_of(side.dtype) | segment.width, lanes);
  };
  fit(segment);
  for (int32_t t = 0; t < segment.num_terms; ++t) fit(terms[t]);
  return lanes;
}

// Collects the descriptors of one launch.
class Launch {
 public:
  explicit Launch(Services& services) : services_(services) {}

  void add(const Segment& segment, const Term* terms) {
    const int64_t needed = sizeof(Band) + sizeof(Piece) + segment.num_terms * sizeof(Term);
    if (bytes_of(bands_, pieces_, terms_) + needed > kListBytes) flush();
    if (pieces_.empty() || !in_one_band(pieces_.back().segment, segment)) {
      bands_.push_back({0, 0, 0, static_cast<int32_t>(pieces_.size()), 0});
    }
    Band& band = bands_.back();
    pieces_.push_back({segment, band.columns, lanes_for(segment, terms)});
    pieces_.back().segment.first_term = static_cast<int32_t>(terms_.size());
    terms_.insert(terms_.end(), terms, terms + segment.num_terms);
    band.columns += segment.blocks * packs_in_run(pieces_.back());
    ++band.num_pieces;
    computes_ |= segment.dtype != Dtype::byte;
  }

  void flush() {
    int64_t threads = 0;
    for (Band& band : bands_) {
      const Piece& first = pieces_[band.first_piece];
      band.first_thread = threads;
      // A warp reads the parameters of its different pieces one after the other.
      const int64_t pieces_in_warp = divide_up(32 * band.num_pieces, band.columns);
      band.threads_per_column =
          threads_per_column(first.segment.rows, band.columns,
                             first.lanes * size_of(first.segment.dtype), pieces_in_warp);
      threads += band.columns * band.threads_per_column;
    }
    if (computes_) {
      launch_threads(services_, WriteSegments<true>(), threads, bands_, pieces_, terms_);
    } else {
      launch_threads(services_, WriteSegments<false>(), threads, bands_, pieces_, terms_);
    }
    bands_.clear();
    pieces_.clear();
    terms_.clear();
    computes_ = false;
  }

 private:
  Services& services_;
  std::vector<Band> bands_;
  std::vector<Piece> pieces_;
  std::vector<Term> terms_;
  bool computes_ = false;
};

static_assert(sizeof(Band) + sizeof(Piece) + kMaxTerms * sizeof(Term) <= kSmallListBytes);

}  // namespace

template <>
bool run<Target::cuda>(const CopyPlan& plan, Services& services) {
  Launch launch(services);
  for (const Segment& segment : plan.segments) {
    launch.add(segment, plan.terms.data() + segment.first_term);
  }
  launch.flush();
  return true;
}

}  // namespace embmods
