// Cuts an output into cells that the same routes cover, one dimension after the other.
#pragma once

#include "copy/routing.h"

namespace embmods {

// A route on a real device, where no size is symbolic.
using Box = Route<int64_t>;
using Boxes = std::vector<Box>;

inline Box concrete(Route<SymInt> route, int64_t rank) {
  return {c10::asIntArrayRefUnchecked(SymIntArrayRef(route.first, route.entries(rank))).data()};
}

// For each output, the routes that bring it an element.
inline std::vector<Boxes> boxes_by_output(const Routing& routing) {
  std::vector<Boxes> boxes(routing.outputs.size());
  routing.for_each([&](Route<SymInt> route, int64_t rank) {
    const Box box = concrete(route, rank);
    for (int64_t d = 0; d < rank; ++d) {
      if (box.size(d) == 0) return;
    }
    boxes[box.output()].push_back(box);
  });
  return boxes;
}

// Calls visit(start, size, boxes) for each cell, with its boxes in route order.
template <class Visit>
class CellSweep {
 public:
  CellSweep(IntArrayRef shape, Visit visit)
      : visit_(visit), shape_(shape), start_(shape.size()), size_(shape.size()) {}

  // `boxes` cover the current cell in the dimensions before `dim`.
  void sweep(const Boxes& boxes, int64_t dim = 0) {
    if (dim == length(shape_)) return visit_(start_, size_, boxes);
    const auto whole = [&](Box box) { return box.size(dim) == shape_[dim]; };
    if (std::all_of(boxes.begin(), boxes.end(), whole)) {
      start_[dim] = 0;
      size_[dim] = shape_[dim];
      return sweep(boxes, dim + 1);
    }
    std::vector<std::pair<int64_t, const int64_t*>> arrivals;
    arrivals.reserve(boxes.size());
    for (Box box : boxes) arrivals.emplace_back(box.output_start(dim), box.first);
    if (!std::is_sorted(arrivals.begin(), arrivals.end()))
      std::sort(arrivals.begin(), arrivals.end());
    const auto end_of = [&](Box box) { return box.output_start(dim) + box.size(dim); };
    Boxes active;
    auto next = arrivals.begin();
    for (int64_t start = 0, end; start < shape_[dim]; start = end) {
      std::erase_if(active, [&](Box box) { return end_of(box) <= start; });
      for (; next != arrivals.end() && next->first == start; ++next) {
        const auto earlier = [](Box box, const int64_t* first) { return box.first < first; };
        active.insert(std::lower_bound(active.begin(), active.end(), next->second, earlier),
                      Box{next->second});
      }
      end = next == arrivals.end() ? shape_[dim] : next->first;
      for (Box box : active) end = std::min(end, end_of(box));
      start_[dim] = start;
      size_[dim] = end - start;
      sweep(active, dim + 1);
    }
  }

 private:
  Visit visit_;
  IntArrayRef shape_;
  at::DimVector start_, size_;
};

}  // namespace embmods
