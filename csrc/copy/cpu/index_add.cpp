// Runs an IndexAddPlan on the CPU. Each table is cut into blocks of rows that fit in the cache,
// and one thread sums a block in index order, so the result is the same at any thread count.
#include <vector>

#include "common/floats.h"
#include "common/streaming.h"
#include "copy/plan.h"

namespace embmods {
namespace {

constexpr int64_t kBlockBytes = 256 << 10;
constexpr int64_t kBytesAhead = 4 << 10;

// One of the values, and the row of the table that it is added to.
struct Entry {
  int64_t position;
  int64_t row;
};

struct Blocks {
  int log_rows;
  int64_t count;
  // With several blocks, block b owns entries[starts[b]:starts[b + 1]].
  Entry* entries;
  int64_t* starts;
};

int64_t sum_bytes(const IndexAdd& group) {
  return group.width * (group.dtype == Dtype::float64 ? 8 : 4);
}

Blocks cut(const IndexAdd& group) {
  int log_rows = 0;
  while ((int64_t{1} << log_rows) < group.rows &&
         (sum_bytes(group) << (log_rows + 1)) <= kBlockBytes) {
    ++log_rows;
  }
  return {log_rows, greater<int64_t>(divide_up(group.rows, int64_t{1} << log_rows), 1), nullptr,
          nullptr};
}

// A stable counting sort of the values by block.
bool sort_by_block(const IndexAdd& group, const Blocks& blocks) {
  return with_ints(group.index, [&](auto index) {
    // Shifted by one, so that filling leaves each block's start in place.
    int64_t* next = blocks.starts + 1;
    memset(blocks.starts, 0, (blocks.count + 2) * sizeof(int64_t));
    for (int64_t i = 0; i < group.count; ++i) {
      const int64_t row = index[i];
      if (!in_range(row, group.rows)) return false;
      ++next[(row >> blocks.log_rows) + 1];
    }
    for (int64_t b = 0; b < blocks.count; ++b) next[b + 1] += next[b];
    for (int64_t i = 0; i < group.count; ++i) {
      const int64_t row = index[i];
      blocks.entries[next[row >> blocks.log_rows]++] = {i, row};
    }
    return true;
  });
}

// Adds the values that `entry_at` lists to the rows of `totals`, which start at `first_row`.
template <class T, class EntryAt>
bool add_entries(const IndexAdd& group, char* totals, int64_t first_row, int64_t rows,
                 int64_t count, EntryAt entry_at) {
  using Total = Sum<T>;
  const int64_t width = group.width, stride = group.value_stride;
  const char* const values = group.values;
  const int64_t fetched = lesser<int64_t>(width * sizeof(T), kBytesAhead);
  const int64_t ahead = kBytesAhead / greater(fetched, 2 * kCacheLine);
  return with_lanes<Total>(width, [&]<int64_t lanes>(Lanes<lanes>) {
    for (int64_t i = 0; i < count; ++i) {
      const Entry entry = entry_at(i);
      if (!in_range(entry.row - first_row, rows)) return false;
      if (width == 0) continue;
      const int64_t later = entry_at(lesser(i + ahead, count - 1)).position;
      prefetch_run(reinterpret_cast<uintptr_t>(values + later * stride), fetched);
      char* const to = totals + (entry.row - first_row) * width * sizeof(Total);
      const char* const from = values + entry.position * stride;
      store_run<Total, Total, lanes>(to, width, [&](int64_t at) {
        return load_as<Total, Total, lanes>(to + at * sizeof(Total)) +
               load_as<Total, T, lanes>(from + at * sizeof(T));
      });
    }
    return true;
  });
}

template <class T>
bool sum_block(const IndexAdd& group, const Blocks& blocks, int64_t block, char* buffer,
               bool stream) {
  using Total = Sum<T>;
  const int64_t first_row = block << blocks.log_rows;
  const int64_t rows = lesser(int64_t{1} << blocks.log_rows, group.rows - first_row);
  const int64_t begin = blocks.entries ? blocks.starts[block] : 0;
  const int64_t count = blocks.entries ? blocks.starts[block + 1] - begin : group.count;
  const int64_t size = rows * group.width;
  char* const table = group.table + first_row * group.width * sizeof(T);
  const int64_t table_bytes = size * sizeof(T);
  const bool in_place = size == 0 || (!stream && (std::is_same_v<T, Total> || count == 0));
  char* const totals = in_place ? table : buffer;
  if (size > 0) memset(totals, 0, in_place || count == 0 ? table_bytes : size * sizeof(Total));
  const auto add = [&](auto entry_at) {
    return add_entries<T>(group, totals, first_row, rows, count, entry_at);
  };
  const bool ok = blocks.entries
                      ? add([entries = blocks.entries + begin](int64_t i) { return entries[i]; })
                      : add([index = group.index](int64_t i) { return Entry{i, index[i]}; });
  if (in_place) return ok;
  if (std::is_same_v<T, Total> || count == 0) {
    stream_run(table, totals, table_bytes);
    finish_streaming();
  } else {
    convert_run(reinterpret_cast<T*>(table), reinterpret_cast<Total*>(totals), size);
  }
  return ok;
}

// Calls body(share, task) for each task. Threads take the next one as they become free, since a
// hot row makes its block much longer than the others.
template <class Body>
bool all_tasks(int64_t tasks, int64_t shares, Body body) {
  std::atomic<int64_t> next{0};
  return all_shares(clamped<int64_t>(tasks, 1, shares), [&](int64_t share) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      if (!body(share, task)) return false;
    }
    return true;
  });
}

}  // namespace

template <>
bool run<kTarget>(const IndexAddPlan& plan, Services& services) {
  std::vector<Blocks> blocks;
  std::vector<int64_t> to_sort;
  std::vector<std::pair<int64_t, int64_t>> tasks;
  int64_t work = 0, table_bytes = 0, buffer_bytes = 0, entries = 0, starts = 0;
  bool widens = false;
  for (const IndexAdd& group : plan.groups) {
    const int64_t g = blocks.size();
    blocks.push_back(cut(group));
    for (int64_t b = 0; b < blocks[g].count; ++b) tasks.emplace_back(g, b);
    work += (group.rows + group.count) * sum_bytes(group) + group.count * sizeof(Entry);
    table_bytes += group.rows * group.width * size_of(group.dtype);
    buffer_bytes = greater(buffer_bytes, sum_bytes(group) << blocks[g].log_rows);
    widens |= size_of(group.dtype) == 2;
    if (blocks[g].count == 1) continue;
    to_sort.push_back(g);
    entries += group.count;
    starts += blocks[g].count + 2;
  }
  const int64_t shares = threads_for(work);
  if (!to_sort.empty()) {
    Entry* next_entry = services.scratch<Entry>(entries + 1);
    int64_t* next_start = services.scratch<int64_t>(starts);
    for (int64_t g : to_sort) {
      blocks[g].entries = next_entry;
      blocks[g].starts = next_start;
      next_entry += plan.groups[g].count;
      next_start += blocks[g].count + 2;
    }
    const auto sort = [&](int64_t, int64_t task) {
      return sort_by_block(plan.groups[to_sort[task]], blocks[to_sort[task]]);
    };
    if (!all_tasks(to_sort.size(), shares, sort)) return false;
  }
  const bool stream = worth_streaming(table_bytes, shares);
  buffer_bytes = stream || widens ? divide_up(buffer_bytes, kCacheLine) * kCacheLine : 0;
  char* buffers = buffer_bytes ? services.scratch<char>(shares * buffer_bytes) : nullptr;
  return all_tasks(tasks.size(), shares, [&](int64_t share, int64_t task) {
    const int64_t g = tasks[task].first;
    return with_float(plan.groups[g].dtype, [&](auto type) {
      return sum_block<decltype(type)>(plan.groups[g], blocks[g], tasks[task].second,
                                       buffers + share * buffer_bytes, stream);
    });
  });
}

}  // namespace embmods
