// Runs an IndexAddPlan on CUDA without atomics, so that each run gives the same bits. The values
// are sorted by row, and the thread of a row's first value sums them all. So that a hot row does
// not serialise, aligned chunks of 32, 32^2 and 32^3 values of one row are summed beforehand.
#include "copy/cuda/packs.h"
#include "copy/plan.h"

namespace embmods {
namespace {

constexpr int kLevels = 3;
constexpr int kLogChunk = 5;
// Up to this many indices and steps, each row looking through all indices beats sorting.
constexpr int64_t kMaxScannedIndices = 256;
constexpr int64_t kMaxScanSteps = 1 << 24;

struct Group : IndexAdd {
  int64_t packs;
  int64_t first_thread;
  int64_t first_entry;  // Among the sorted values of the launch.
  int64_t first_key;    // A key is a row number that counts across the groups.
  int64_t first_partial;
  bool whole_packs;

  EMBMODS_SHARED int64_t partial_row_bytes() const {
    return divide_up(width * (dtype == Dtype::float64 ? 8 : 4), kPackBytes) * kPackBytes;
  }

  // Where the sums of the chunks of a level start among the partial sums, level 1 first.
  EMBMODS_SHARED int64_t level_start(int level) const {
    int64_t chunks = 0;
    for (int below = 1; below < level; ++below) chunks += count >> (kLogChunk * below);
    return first_partial + chunks * partial_row_bytes();
  }
};

Group describe(const IndexAdd& add) {
  const int64_t row_bytes = add.width * size_of(add.dtype);
  const int64_t bits = address(add.table) | address(add.values) | add.value_stride | row_bytes;
  const bool whole_packs = alignment(bits, kPackBytes) == kPackBytes;
  return {add, whole_packs ? row_bytes / kPackBytes : add.width, 0, 0, 0, 0, whole_packs};
}

// A thread's group, and its item (a row, value or chunk) and pack in there.
struct Task {
  EMBMODS_DEVICE Task(int64_t thread, List<Group> groups)
      : group(groups.holding(thread, &Group::first_thread)),
        item((thread - group.first_thread) / group.packs),
        pack(thread - group.first_thread - item * group.packs) {}

  template <class Totals, class T>
  EMBMODS_DEVICE void add_value(Totals& totals, T, int64_t position) const {
    totals.template add<T>(group.values + position * group.value_stride +
                           pack * Totals::lanes * sizeof(T));
  }

  template <class Totals, class T>
  EMBMODS_DEVICE void store_row(const Totals& totals, T, int64_t row) const {
    totals.template store<T>(group.table + (row * group.width + pack * Totals::lanes) * sizeof(T));
  }

  const Group& group;
  int64_t item, pack;
};

struct ScanIndices {
  EMBMODS_DEVICE void operator()(int64_t thread, List<Group> groups) const {
    const Task task(thread, groups);
    with_totals_of(task.group.dtype, task.group.whole_packs, [&](auto totals, auto type) {
      totals.clear();
      for (int64_t i = 0; i < task.group.count; ++i) {
        if (RowMap{task.group.index, task.group.rows}.checked_at(i) == task.item)
          task.add_value(totals, type, i);
      }
      task.store_row(totals, type, task.item);
    });
  }
};

struct WriteKeys {
  void* keys;
  bool wide;

  EMBMODS_DEVICE void operator()(int64_t entry, List<Group> groups) const {
    const Group& group = groups.holding(entry, &Group::first_entry);
    const int64_t row = RowMap{group.index, group.rows}.checked_at(entry - group.first_entry);
    store_int(keys, wide, entry, group.first_key + row);
  }
};

// At level 0 a thread sums a whole row into the table. Above, it sums a chunk of that level.
struct SumSorted {
  Services::Sorted sorted;
  char* partials;
  int levels;
  int level;

  EMBMODS_DEVICE void operator()(int64_t thread, List<Group> groups) const {
    const Task task(thread, groups);
    const Group& group = task.group;
    const auto key_at = [&](int64_t i) { return sorted.keys[group.first_entry + i]; };
    const int64_t begin = task.item << (kLogChunk * level);
    const int64_t key = key_at(begin);
    int64_t end = (task.item + 1) << (kLogChunk * level);
    if (level > 0 ? key_at(end - 1) != key : begin > 0 && key_at(begin - 1) == key) return;
    if (level == 0) {
      const auto reaches = [&](int64_t more) {
        return end + more <= group.count && key_at(end + more - 1) == key;
      };
      int64_t step = 1;
      for (; reaches(step); step *= 2) end += step;
      for (step /= 2; step > 0; step /= 2) end += reaches(step) ? step : 0;
    }
    with_totals_of(group.dtype, group.whole_packs, [&](auto totals, auto type) {
      using Total = typename decltype(totals)::Total;
      const auto partial = [&](int of_level) {
        return partials + group.level_start(of_level) + task.pack * sizeof totals.values;
      };
      totals.clear();
      // Each step adds a stretch of the largest chunks that start at `at` and fit.
      for (int64_t at = begin; at < end;) {
        const auto size = [](int of_level) { return int64_t{1} << (kLogChunk * of_level); };
        const int highest = level > 0 ? level - 1 : levels;
        int used = highest;
        while (used > 0 && ((at & (size(used) - 1)) != 0 || at + size(used) > end)) --used;
        const int64_t stop = used == highest ? end : lesser(end, (at | (size(used + 1) - 1)) + 1);
        const int64_t first = at >> (kLogChunk * used), last = stop >> (kLogChunk * used);
        if (used == 0) {
          const int64_t* positions = sorted.positions + group.first_entry;
#pragma unroll 4
          for (int64_t i = first; i < last; ++i) {
            task.add_value(totals, type, positions[i] - group.first_entry);
          }
        } else {
          const char* sums = partial(used);
#pragma unroll 4
          for (int64_t i = first; i < last; ++i) {
            totals.template add<Total>(sums + i * group.partial_row_bytes());
          }
        }
        at = last << (kLogChunk * used);
      }
      if (level == 0) return task.store_row(totals, type, key - group.first_key);
      totals.template store<Total>(partial(level) + task.item * group.partial_row_bytes());
    });
  }
};

void sort_and_sum(Services& services, std::vector<Group>& groups) {
  int64_t entries = 0, keys = 0, partial_bytes = 0;
  int levels = 0;
  for (Group& group : groups) {
    group.first_entry = entries;
    group.first_key = keys;
    group.first_partial = partial_bytes;
    entries += group.count;
    keys += group.rows;
    partial_bytes = group.level_start(kLevels + 1);
    while (levels < kLevels && group.count >> (kLogChunk * (levels + 1)) > 1) ++levels;
  }
  // Sorting int32 keys takes half the passes.
  const bool wide = keys > INT32_MAX;
  void* unsorted = services.scratch<char>(entries * (wide ? 8 : 4));
  launch_threads(services, WriteKeys{unsorted, wide}, entries, groups);
  SumSorted sum{services.stable_sort({unsorted, 1, wide}, entries),
                services.scratch<char>(partial_bytes), levels, 0};
  for (sum.level = 1; sum.level <= levels; ++sum.level) {
    launch_items(services, sum, groups, [&](const Group& group) {
      return (group.count >> (kLogChunk * sum.level)) * group.packs;
    });
  }
  sum.level = 0;
  launch_items(services, sum, groups, [](const Group& group) { return group.count * group.packs; });
}

}  // namespace

template <>
bool run<Target::cuda>(const IndexAddPlan& plan, Services& services) {
  std::vector<Group> scanned, sorted;
  CopyPlan zeros;
  for (const IndexAdd& add : plan.groups) {
    const Group group = describe(add);
    const int64_t row_bytes = add.width * size_of(add.dtype);
    if (add.rows * row_bytes == 0) {
      if (add.count > 0) zeros.segments.push_back(unplaced(add.count, 1, 0, add.index, add.rows));
    } else if (add.count <= kMaxScannedIndices &&
               add.rows * group.packs * add.count <= kMaxScanSteps) {
      scanned.push_back(group);
    } else {
      sorted.push_back(group);
      Segment& table = zeros.segments.emplace_back(unplaced(add.rows, 1, row_bytes));
      table.data = add.table;
      table.row_stride = row_bytes;
    }
  }
  run<Target::cuda>(zeros, services);
  launch_items(services, ScanIndices(), scanned,
               [](const Group& group) { return group.rows * group.packs; });
  for_each_launch(sorted, [&](std::vector<Group>& groups) { sort_and_sum(services, groups); });
  return true;
}

}  // namespace embmods
