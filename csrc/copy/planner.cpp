#include "copy/planner.h"

#include "runtime/launch.h"
#include "runtime/output.h"

namespace embmods {
namespace {

// A plan runs early once it is this long, which bounds its memory.
constexpr int64_t kMaxPlanEntries = 1 << 16;
// Work is shared out by rows, so a run longer than this is cut into rows.
constexpr int64_t kLongRun = 1 << 14;

struct Axis {
  int64_t size;
  int64_t dim;  // The dimension whose strides step along it; -1 if there is none.
};

}  // namespace

ScalarType summable(ScalarType dtype) {
  TORCH_CHECK_TYPE(at::isFloatingType(dtype) || at::isComplexType(dtype), "cannot sum ",
                   spelled(dtype), ", expected a floating dtype");
  return at::isComplexType(dtype) || is_float(dtype) ? dtype : at::kFloat;
}

Tensor with_dense_rows(const Tensor& tensor, int64_t first_dense) {
  bool dense = true;
  for (int64_t d = tensor.dim() - 1, expected = 1; d >= first_dense; --d) {
    dense &= tensor.sizes()[d] == 1 || tensor.strides()[d] == expected;
    expected *= tensor.sizes()[d];
  }
  if (dense || tensor.numel() == 0) return tensor;
  Tensor distinct = tensor;
  for (int64_t d = 0; d < first_dense; ++d) {
    if (tensor.strides()[d] == 0) distinct = distinct.narrow(d, 0, 1);
  }
  return distinct.contiguous().expand(tensor.sizes());
}

CopyPlanner::CopyPlanner(at::Device device, int64_t expected_segments) : device_(device) {
  plan_.segments.reserve(expected_segments);
  plan_.terms.reserve(expected_segments);
}

void CopyPlanner::add(const Window& target, c10::ArrayRef<Window> terms, IntArrayRef shape) {
  for (int64_t size : shape) {
    if (size == 0) return;
  }
  if (length(terms) > kMaxTerms) return add_folded(target, terms, shape);
  add_window(target, terms, shape, {}, 0);
}

// Rows of no width are planned too, so that their indices are checked.
void CopyPlanner::add_indexed(const Window& target, const Window& source, IntArrayRef shape,
                              Ints index, int64_t source_rows) {
  if (shape[0] == 0) return;
  const bool empty = std::find(shape.begin(), shape.end(), 0) != shape.end();
  if (!empty) return add_window(target, source, shape, index, source_rows);
  plan_.segments.push_back(unplaced(shape[0], 1, 0, index, source_rows));
}

// Completes a segment whose width is in elements. `locate` gives a window's address and strides.
template <class Locate>
void CopyPlanner::add_segment(const Window& target, c10::ArrayRef<Window> terms,
                              const Segment& extent, Locate locate) {
  Segment& segment = plan_.segments.emplace_back(extent);
  const bool only_moves = terms.empty() || (terms.size() == 1 && terms[0].dtype == target.dtype);
  const auto place = [&](Term& term, const Window& window) {
    term = locate(window);
    term.dtype = only_moves ? Dtype::byte : kernel_dtype(c10::toRealValueType(window.dtype));
    segment.sums_in_double |= term.dtype == Dtype::float64;
  };
  Term to;
  place(to, target);
  segment.data = const_cast<char*>(to.data);
  segment.row_stride = to.row_stride;
  segment.block_stride = to.block_stride;
  segment.dtype = to.dtype;
  // A complex element counts as two real ones.
  segment.width *= only_moves ? target.element_size : at::isComplexType(target.dtype) ? 2 : 1;
  segment.first_term = static_cast<int32_t>(plan_.terms.size());
  segment.num_terms = static_cast<int32_t>(terms.size());
  for (const Window& term : terms) place(plan_.terms.emplace_back(), term);
  merge_last_segment();
  if (length(plan_.segments) + length(plan_.terms) > kMaxPlanEntries) ok_ = run();
}

// Columns of matrices are by far the commonest windows, and need no search for their layout.
[[gnu::flatten]] void CopyPlanner::add_window(const Window& target, c10::ArrayRef<Window> terms,
                                              IntArrayRef shape, Ints index, int64_t source_rows) {
  bool are_columns =
      shape.size() == 2 && target.strides[1] == 1 && (index.data || target.strides[0] != shape[1]);
  for (const Window& term : terms) are_columns = are_columns && term.strides[1] == 1;
  if (!are_columns) return add_segments(target, terms, shape, index, source_rows);
  const bool steps = index.data || shape[0] > 1;
  add_segment(target, terms, unplaced(shape[0], 1, shape[1], index, source_rows),
              [&](const Window& w) { return Term{w.data, steps ? w.byte_stride(0) : 0, 0, {}}; });
}

C10_NOINLINE void CopyPlanner::add_segments(const Window& target, c10::ArrayRef<Window> terms,
                                            IntArrayRef shape, Ints index, int64_t source_rows) {
  const auto all_windows = [&](auto holds) {
    return holds(target) && std::all_of(terms.begin(), terms.end(), holds);
  };
  // From the inside out: take dimensions into the run while it stays contiguous, then into axes.
  int64_t width = 1;
  c10::SmallVector<Axis, 6> axes;
  for (int64_t d = length(shape) - 1; d >= (index.data ? 1 : 0); --d) {
    if (shape[d] == 1) continue;
    if (axes.empty() && all_windows([&](const Window& w) { return w.strides[d] == width; })) {
      width *= shape[d];
    } else if (!axes.empty() && all_windows([&](const Window& w) {
                 return w.strides[d] == w.strides[axes.back().dim] * axes.back().size;
               })) {
      axes.back().size *= shape[d];
    } else {
      axes.push_back({shape[d], d});
    }
  }
  const Axis rows = index.data     ? Axis{shape[0], 0}
                    : axes.empty() ? Axis{1, -1}
                                   : axes.pop_back_val();
  // The longest axis that is left becomes the blocks. Any others multiply the segments.
  Axis blocks{1, -1};
  int64_t repeats = 1;
  if (!axes.empty()) {
    const auto longest =
        std::max_element(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.size < b.size; });
    blocks = *longest;
    axes.erase(longest);
    for (Axis axis : axes) repeats *= axis.size;
  }

  const Segment segment = unplaced(rows.size, blocks.size, width, index, source_rows);
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    add_segment(target, terms, segment, [&](const Window& w) {
      const auto stride = [&](Axis axis) { return axis.dim < 0 ? 0 : w.byte_stride(axis.dim); };
      const char* data = w.data;
      int64_t rest = repeat;
      for (Axis axis : axes) {
        data += rest % axis.size * stride(axis);
        rest /= axis.size;
      }
      return Term{data, stride(rows), stride(blocks), {}};
    });
  }
}

// Sums the terms in groups into temporaries, which lose no precision, and then sums those.
void CopyPlanner::add_folded(const Window& target, c10::ArrayRef<Window> terms, IntArrayRef shape) {
  ScalarType dtype = promoted(at::kFloat, target.dtype);
  for (const Window& term : terms) dtype = promoted(dtype, term.dtype);
  if (!partial_sums_) partial_sums_ = std::make_unique<CopyPlanner>(device_, 0);
  const int64_t group = std::max(kMaxTerms, divide_up(length(terms), kMaxTerms));
  std::vector<Window> sums;
  for (int64_t first = 0; first < length(terms); first += group) {
    sums.push_back(
        Window::writing(keep(new_output(c10::fromIntArrayRefSlow(shape), dtype, device_))));
    partial_sums_->add(sums.back(), terms.slice(first, std::min(group, length(terms) - first)),
                       shape);
  }
  add_segments(target, sums, shape, {}, 0);
}

void CopyPlanner::merge_last_segment() {
  if (plan_.segments.size() < 2) return;
  const Segment& next = plan_.segments.back();
  Segment& last = plan_.segments.end()[-2];
  const auto continues = [&](const auto& a, const auto& b) {
    return a.data + last.width * size_of(a.dtype) == b.data && a.dtype == b.dtype &&
           a.row_stride == b.row_stride && a.block_stride == b.block_stride;
  };
  if (last.index.data || next.index.data || last.num_terms != next.num_terms) return;
  for (int32_t t = 0; t < last.num_terms; ++t) {
    if (!continues(plan_.terms[last.first_term + t], plan_.terms[next.first_term + t])) return;
  }
  if (last.rows != next.rows || last.blocks != next.blocks || !continues(last, next)) return;
  last.width += next.width;
  plan_.terms.resize(next.first_term);
  plan_.segments.pop_back();
}

void CopyPlanner::cut_long_runs() {
  for (size_t s = 0, count = plan_.segments.size(); s < count; ++s) {
    Segment& head = plan_.segments[s];
    if (head.width < 2 * kLongRun || head.rows > 1 || head.blocks > 1 || head.index.data) continue;
    Segment tail = head;
    head.rows = head.width / kLongRun;
    head.width = kLongRun;
    head.row_stride = kLongRun * size_of(head.dtype);
    tail.width %= kLongRun;
    tail.data += head.rows * head.row_stride;
    tail.first_term = static_cast<int32_t>(plan_.terms.size());
    for (int32_t t = 0; t < head.num_terms; ++t) {
      Term& term = plan_.terms[head.first_term + t];
      term.row_stride = kLongRun * size_of(term.dtype);
      plan_.terms.push_back({term.data + head.rows * term.row_stride, 0, 0, term.dtype});
    }
    if (tail.width > 0) plan_.segments.push_back(tail);
  }
}

// A table is out of the cache if it is large, or if all of them together are.
void CopyPlanner::mark_cold_tables() {
  const auto table_bytes = [&](const Segment& s) {
    return s.index.data && s.num_terms > 0
               ? 1.0 * s.index_limit * plan_.terms[s.first_term].row_stride
               : 0;
  };
  double total = 0;
  for (const Segment& segment : plan_.segments) total += table_bytes(segment);
  if (total <= kCachedBytes) return;
  const int64_t least = total > 16 * kCachedBytes ? kCachedBytes / 32 : kCachedBytes;
  for (Segment& segment : plan_.segments) segment.fetches_rows = table_bytes(segment) > least;
}

C10_NOINLINE bool CopyPlanner::run() {
  if (partial_sums_) ok_ &= partial_sums_->run();
  cut_long_runs();
  mark_cold_tables();
  ok_ &= launch(plan_, device_);
  plan_.segments.clear();
  plan_.terms.clear();
  return ok_;
}

}  // namespace embmods
