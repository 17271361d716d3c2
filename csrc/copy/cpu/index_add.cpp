// Runs an IndexAddPlan on the CPU. Each table is cut into blocks of rows that fit in the cache,
// and one thread sums a block in index order, so the result is the same at any thread count.
#include <vector>

#include "copy/cpu/block_sums.h"

namespace embmods {
namespace {

constexpr int64_t kBlockBytes = 256 << 10;

struct Blocks {
  int log_rows;
  int64_t count;
  // With several blocks, block b owns entries[starts[b]:starts[b + 1]].
  Entry* entries;
  int64_t* starts;
};

// Sorting the values by block costs more than a table of twice the cached size does. So such a
// table stays whole, unless threads need its blocks.
Blocks cut(const IndexAdd& group, bool enough_groups) {
  const bool stays_whole = enough_groups && group.count >= kManyValues &&
                           8 * group.count >= group.rows &&
                           group.rows * sum_bytes(group) <= kCachedBytes * 2;
  int log_rows = 0;
  while ((int64_t{1} << log_rows) < group.rows &&
         (stays_whole || (sum_bytes(group) << (log_rows + 1)) <= kBlockBytes)) {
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

template <class T>
bool sum_block(const IndexAdd& group, const Blocks& blocks, int64_t block, char* buffer,
               bool stream) {
  const int64_t first_row = block << blocks.log_rows;
  const int64_t rows = lesser(int64_t{1} << blocks.log_rows, group.rows - first_row);
  if (!blocks.entries) {
    const auto entry_at = [index = group.index](int64_t i) { return Entry{i, index[i]}; };
    return sum_block<T>(group, Received<decltype(entry_at)>{first_row, rows, group.count, entry_at},
                        buffer, stream);
  }
  const int64_t begin = blocks.starts[block];
  const auto entry_at = [entries = blocks.entries + begin](int64_t i) { return entries[i]; };
  const int64_t count = blocks.starts[block + 1] - begin;
  return sum_block<T>(group, Received<decltype(entry_at)>{first_row, rows, count, entry_at}, buffer,
                      stream);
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
  int64_t work = 0, table_bytes = 0, entries = 0, starts = 0;
  for (const IndexAdd& group : plan.groups) {
    work += (group.rows + group.count) * sum_bytes(group) + group.count * sizeof(Entry);
    table_bytes += group.rows * group.width * size_of(group.dtype);
  }
  const int64_t shares = threads_for(work), num_groups = plan.groups.size();
  for (int64_t g = 0; g < num_groups; ++g) {
    const IndexAdd& group = plan.groups[g];
    blocks.push_back(cut(group, num_groups >= 4 * (shares - 1)));
    for (int64_t b = 0; b < blocks[g].count; ++b) tasks.emplace_back(g, b);
    if (blocks[g].count == 1) continue;
    to_sort.push_back(g);
    entries += group.count;
    starts += blocks[g].count + 2;
  }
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
  int64_t buffer_bytes = 0;
  for (int64_t g = 0; g < num_groups; ++g) {
    const int64_t rows = lesser(int64_t{1} << blocks[g].log_rows, plan.groups[g].rows);
    buffer_bytes = greater(buffer_bytes, buffer_bytes_for(plan.groups[g], rows, stream));
  }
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
