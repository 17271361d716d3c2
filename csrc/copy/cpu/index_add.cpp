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
// A block is sparse where its values could reach no more than one in so many of its cache lines.
constexpr int64_t kSparse = 8;
constexpr int64_t kManyValues = 64;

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

// The values that one block of a table receives: entry_at(0) to entry_at(count - 1).
template <class EntryAt>
struct Received {
  int64_t first_row, rows, count;
  EntryAt entry_at;
};

// Calls add(row of the block, value) for each. Returns false if an index is out of range.
template <class T, class EntryAt, class Add>
EMBMODS_SHARED bool for_values(const IndexAdd& group, const Received<EntryAt> block, Add add) {
  const int64_t stride = group.value_stride;
  const char* const values = group.values;
  const int64_t fetched = lesser<int64_t>(group.width * sizeof(T), kBytesAhead);
  const int64_t ahead = kBytesAhead / greater(fetched, 2 * kCacheLine);
  // The processor foresees narrow values that come in order.
  const bool fetch = block.count < group.count || stride >= kCacheLine;
  for (int64_t i = 0; i < block.count; ++i) {
    const Entry entry = block.entry_at(i);
    if (!in_range(entry.row - block.first_row, block.rows)) return false;
    if (fetch) {
      const int64_t later = block.entry_at(lesser(i + ahead, block.count - 1)).position;
      prefetch_run(reinterpret_cast<uintptr_t>(values) + later * stride, fetched);
    }
    add(entry.row - block.first_row, values + entry.position * stride);
  }
  return true;
}

template <class T, class EntryAt>
bool add_values(const IndexAdd& group, const Received<EntryAt>& block, char* totals) {
  using Total = Sum<T>;
  const int64_t width = group.width;
  return with_lanes<Total>(width, [&]<int64_t lanes>(Lanes<lanes>) {
    return for_values<T>(group, block, [=](int64_t row, const char* from) {
      char* const to = totals + row * width * sizeof(Total);
      store_run<Total, Total, lanes>(to, width, [&](int64_t at) {
        return load_as<Total, Total, lanes>(to + at * sizeof(Total)) +
               load_as<Total, T, lanes>(from + at * sizeof(T));
      });
    });
  });
}

// For rows that are hit often. Reading back what overlapping vectors wrote stalls the processor,
// so here the last vector of a row has a place of its own in the buffer.
template <class T, class EntryAt>
bool sum_apart(const IndexAdd& group, const Received<EntryAt>& block, char* buffer, char* table) {
  using Total = Sum<T>;
  const int64_t width = group.width;
  return with_lanes<Total>(width, [&]<int64_t lanes>(Lanes<lanes>) {
    constexpr int64_t kBytes = lanes * sizeof(Total);
    const int64_t vectors = divide_up(width, lanes);
    const auto for_vectors = [=](int64_t row, auto body) {
      char* total = buffer + row * vectors * kBytes;
      for (int64_t at = 0; at < width - lanes; at += lanes, total += kBytes)
        body(total, at * sizeof(T));
      body(total, (width - lanes) * sizeof(T));
    };
    memset(buffer, 0, block.rows * vectors * kBytes);
    const bool ok = for_values<T>(group, block, [=](int64_t row, const char* from) {
      for_vectors(row, [=](char* total, int64_t at) {
        store(total, load_as<Total, Total, lanes>(total) + load_as<Total, T, lanes>(from + at));
      });
    });
    for (int64_t row = 0; row < block.rows; ++row, table += width * sizeof(T)) {
      for_vectors(row, [=](char* total, int64_t at) {
        store_as<T, Total, lanes>(table + at, load_as<Total, Total, lanes>(total));
      });
    }
    return ok;
  });
}

void write_zeros(char* to, int64_t bytes, bool stream) {
  if (!stream) return void(memset(to, 0, bytes));
  stream_zeros(to, bytes);
  finish_streaming();
}

template <class T, class EntryAt>
bool sum_block(const IndexAdd& group, const Received<EntryAt>& block, char* buffer, bool stream) {
  using Total = Sum<T>;
  const auto& [first_row, rows, count, entry_at] = block;
  const int64_t width = group.width, size = rows * width;
  if (size == 0) {
    for (int64_t i = 0; i < count; ++i) {
      if (!in_range(entry_at(i).row - first_row, rows)) return false;
    }
    return true;
  }
  char* const table = group.table + first_row * width * sizeof(T);
  const auto add_to = [&](char* totals) { return add_values<T>(group, block, totals); };
  if (count >= 2 * rows && count >= kManyValues) return sum_apart<T>(group, block, buffer, table);
  if (!stream && std::is_same_v<T, Total>) {
    write_zeros(table, size * sizeof(T), false);
    return add_to(table);
  }
  auto* const totals = reinterpret_cast<Total*>(buffer);
  const auto round = [&](int64_t start, int64_t length) {
    convert_run(reinterpret_cast<T*>(table) + start, totals + start, length);
  };
  if (count * greater<int64_t>(width * sizeof(T), kCacheLine) * kSparse >
      size * int64_t{sizeof(T)}) {
    write_zeros(buffer, size * sizeof(Total), false);
    if (!add_to(buffer)) return false;
    if constexpr (std::is_same_v<T, Total>) {
      stream_run(table, buffer, size * sizeof(T));
      finish_streaming();
    } else {
      round(0, size);
    }
    return true;
  }
  // Few rows get a value, so only those pass through the buffer.
  const auto for_entries = [&](auto body) {
    for (int64_t i = 0; i < block.count; ++i) {
      const int64_t row = block.entry_at(i).row - block.first_row;
      if (in_range(row, block.rows)) body(row * width);
    }
  };
  write_zeros(table, size * sizeof(T), stream);
  for_entries([&](int64_t start) {
    prefetch_run(reinterpret_cast<uintptr_t>(table) + start * sizeof(T), width * sizeof(T));
    memset(totals + start, 0, width * sizeof(Total));
  });
  if (!add_to(buffer)) return false;
  for_entries([&](int64_t start) { round(start, width); });
  return true;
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
  for (size_t g = 0; g < blocks.size(); ++g) {
    const IndexAdd& group = plan.groups[g];
    const bool sums_in_table = !stream && size_of(group.dtype) > 2 && group.count < kManyValues;
    if (sums_in_table || group.count == 0) continue;
    // With room for one more vector in each row.
    const int64_t row = sum_bytes(group) + lesser(sum_bytes(group), kVectorBytes);
    buffer_bytes =
        greater(buffer_bytes,
                divide_up(row * lesser(int64_t{1} << blocks[g].log_rows, group.rows), kCacheLine) *
                    kCacheLine);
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
