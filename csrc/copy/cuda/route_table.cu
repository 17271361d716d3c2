// Runs a RouteTablePlan on CUDA, reading the table there. A first kernel checks it and finds the
// sources of each target column; a second copies or sums them.
#include "copy/cuda/packs.h"
#include "copy/route_table.h"

namespace embmods {
namespace {

// Columns and packs are numbered across all sources, and across all targets.
struct Placed : Matrix {
  int64_t first_column;
  int64_t first_pack;
};

// One source of a target column.
struct Link {
  const char* data;  // Null where the column is zero.
  int64_t row_stride;
  const Link* next;
  bool whole_pack;  // In the first link: the 16 bytes from here on can move as one.
};

struct Layout {
  RouteTable table;
  bool reverse;
  int64_t element_size;
  int32_t num_sources;
  int32_t num_targets;
  int64_t source_columns;
  int64_t target_columns;
  const Placed* staged;  // The sources and targets, where they do not fit the parameters.
  Link* first_links;     // One for each target column.
  Link* later_links;     // In reverse, one for each source column, which has one route.

  EMBMODS_DEVICE List<Placed> sources(List<Placed> given) const {
    return {staged ? staged : given.items, num_sources};
  }
  EMBMODS_DEVICE List<Placed> targets(List<Placed> given) const {
    return {sources(given).items + num_sources, num_targets};
  }
};

// Safe on a route that has not been checked yet.
EMBMODS_DEVICE bool writes(const ColumnRoute& route, int64_t column) {
  return in_range(route.output_start, column + 1) && column - route.output_start < route.width;
}

struct Stage {
  Placed* staged;

  EMBMODS_DEVICE void operator()(int64_t i, List<Placed> matrices) const {
    staged[i] = matrices[i];
  }
};

// A thread checks the route, the input and the output column of its number, where they exist.
struct FindLinks : Layout {
  EMBMODS_DEVICE void operator()(int64_t thread, List<Placed> matrices) const {
    const List<Placed> from = sources(matrices), to = targets(matrices);
    const List<Placed> inputs = reverse ? to : from, outputs = reverse ? from : to;
    if (thread < table.count) check_route(thread, inputs, outputs);
    if (thread < inputs.size) {
      assert(inputs[thread].width == table.input_width(thread) &&
             "embmods: an input does not have the width that its table says");
    }
    if (reverse && thread < source_columns) {
      const Placed& output = from.holding(thread, &Placed::first_column);
      const int64_t number = &output - from.items, column = thread - output.first_column;
      int64_t routes = 0;
#pragma unroll 4
      for (int64_t i = 0; i < table.count; ++i) {
        const ColumnRoute route = table[i];
        routes += route.output == number && writes(route, column);
      }
      check_written_once(routes);
    }
    if (thread < target_columns) link_column(thread, from, to);
  }

  static EMBMODS_DEVICE void check_written_once(int64_t routes) {
    assert(routes == 1 && "embmods: the routes do not write each output column once");
  }

  EMBMODS_DEVICE void check_route(int64_t i, List<Placed> inputs, List<Placed> outputs) const {
    const ColumnRoute route = table[i];
    assert(in_range(route.input, inputs.size) && in_range(route.output, outputs.size) &&
           within(route.input_start, route.width, inputs[route.input].width) &&
           within(route.output_start, route.width, outputs[route.output].width) &&
           "embmods: a route or a feature is out of range");
  }

  EMBMODS_DEVICE void link_column(int64_t number, List<Placed> from, List<Placed> to) const {
    const Placed& target = to.holding(number, &Placed::first_column);
    const int64_t column = number - target.first_column;
    int64_t bits = address(target.data + column * element_size) | target.row_stride;
    int64_t alike = target.width - column;  // Columns from here on with the same routes.
    int64_t routes = 0;
    Link first{};
#pragma unroll 4
    for (int64_t i = 0; i < table.count; ++i) {
      const ColumnRoute route = reverse ? table[i].reversed() : table[i];
      if (route.output != &target - to.items || route.width <= 0) continue;
      if (route.output_start > column) alike = lesser(alike, route.output_start - column);
      if (!writes(route, column)) continue;
      check_route(i, reverse ? to : from, reverse ? from : to);
      const int64_t offset = column - route.output_start;
      alike = lesser(alike, route.width - offset);
      ++routes;
      const Placed& source = from[route.input];
      const Link* earlier = nullptr;
      if (first.data && reverse) {
        Link& slot = later_links[source.first_column + route.input_start + offset];
        slot = first;
        earlier = &slot;
      }
      first = {source.data + (route.input_start + offset) * element_size, source.row_stride,
               earlier, false};
      bits |= address(first.data) | first.row_stride;
    }
    if (!reverse) check_written_once(routes);
    first.whole_pack =
        alike * element_size >= kPackBytes && alignment(bits, kPackBytes) == kPackBytes;
    first_links[number] = first;
  }
};

struct FollowLinks : Layout {
  int64_t batch;
  int64_t packs;
  int64_t threads_per_pack;
  Dtype dtype;

  EMBMODS_DEVICE void operator()(int64_t thread, List<Placed> matrices) const {
    const Rows rows{thread / packs, threads_per_pack, batch};
    const int64_t pack = thread - rows.first * packs;
    const Placed& target = targets(matrices).holding(pack, &Placed::first_pack);
    const int64_t lanes = kPackBytes / element_size;
    const int64_t begin = (pack - target.first_pack) * lanes;
    const bool whole = first_links[target.first_column + begin].whole_pack;
    const int64_t end = whole ? begin + 1 : lesser(begin + lanes, target.width);
    for (int64_t column = begin; column < end; ++column) {
      write(target.data + column * element_size, target.row_stride,
            first_links[target.first_column + column], whole ? kPackBytes : element_size, rows);
    }
  }

  EMBMODS_DEVICE void write(char* to, int64_t stride, const Link& first, int64_t bytes,
                            Rows rows) const {
    if (!first.next) {
      return move_packs(bytes, to, stride, first.data, first.row_stride, rows, RowMap{});
    }
    with_totals_of(dtype, bytes == kPackBytes, [&](const auto empty, auto type) {
      using T = decltype(type);
      for (int64_t row = rows.first; row < rows.end; row += rows.step) {
        // Twice for a complex number that is narrower than a pack.
        for (int64_t at = 0; at < bytes; at += empty.lanes * sizeof(T)) {
          auto totals = empty;
          for (const Link* link = &first; link; link = link->next) {
            totals.template add<T>(link->data + row * link->row_stride + at);
          }
          totals.template store<T>(to + row * stride + at);
        }
      }
    });
  }
};

}  // namespace

template <>
bool run<Target::cuda>(const RouteTablePlan& plan, Services& services) {
  std::vector<Placed> matrices;
  const auto place = [&](const std::vector<Matrix>& side) {
    Placed end{};
    for (const Matrix& matrix : side) {
      matrices.push_back({matrix, end.first_column, end.first_pack});
      end.first_column += matrix.width;
      end.first_pack += divide_up(matrix.width * plan.element_size, kPackBytes);
    }
    return end;
  };
  const int64_t source_columns = place(plan.sources).first_column;
  const Placed targets_end = place(plan.targets);
  const int64_t target_columns = targets_end.first_column, packs = targets_end.first_pack;
  const int64_t checks = greater(greater<int64_t>(plan.table.count, matrices.size()),
                                 greater(plan.reverse ? source_columns : 0, target_columns));
  Placed* staged = nullptr;
  if (bytes_of(matrices) > kListBytes) {
    Placed* next = staged = services.scratch<Placed>(matrices.size());
    for_each_launch(matrices, [&](const std::vector<Placed>& part) {
      launch_threads(services, Stage{next}, part.size(), part);
      next += part.size();
    });
    matrices.clear();
  }
  Link* links = services.scratch<Link>(target_columns + (plan.reverse ? source_columns : 0));
  const Layout layout{plan.table,
                      plan.reverse,
                      plan.element_size,
                      static_cast<int32_t>(plan.sources.size()),
                      static_cast<int32_t>(plan.targets.size()),
                      source_columns,
                      target_columns,
                      staged,
                      links,
                      links + target_columns};
  launch_threads(services, FindLinks{layout}, checks, matrices);
  const int64_t per_pack = threads_per_column(plan.batch, packs, kPackBytes, 1);
  launch_threads(services, FollowLinks{layout, plan.batch, packs, per_pack, plan.dtype},
                 packs * per_pack, matrices);
  return true;
}

}  // namespace embmods
