// Sums the values of one block of a table's rows, in index order.
#pragma once

#include "common/floats.h"
#include "common/streaming.h"
#include "copy/plan.h"

namespace embmods {
namespace {

constexpr int64_t kBytesAhead = 4 << 10;
// A block is sparse where its values could reach no more than one in so many of its cache lines.
constexpr int64_t kSparse = 8;
constexpr int64_t kManyValues = 64;

// One of the values, and the row of the table that it is added to.
struct Entry {
  int64_t position;
  int64_t row;
};

inline int64_t sum_bytes(const IndexAdd& group) {
  return group.width * (group.dtype == Dtype::float64 ? 8 : 4);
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

inline void write_zeros(char* to, int64_t bytes, bool stream) {
  if (!stream) return void(memset(to, 0, bytes));
  stream_zeros(to, bytes);
  finish_streaming();
}

// What sum_block needs for a block of so many rows: their sums, and one more vector in each.
inline int64_t buffer_bytes_for(const IndexAdd& group, int64_t rows, bool stream) {
  const bool sums_in_table = !stream && size_of(group.dtype) > 2 && group.count < kManyValues;
  if (sums_in_table || group.count == 0) return 0;
  const int64_t row = sum_bytes(group) + lesser(sum_bytes(group), kVectorBytes);
  return divide_up(rows * row, kCacheLine) * kCacheLine;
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
    memset(table, 0, size * sizeof(T));
    return add_to(table);
  }
  auto* const totals = reinterpret_cast<Total*>(buffer);
  const auto round = [&](int64_t start, int64_t length) {
    convert_run(reinterpret_cast<T*>(table) + start, totals + start, length);
  };
  if (count * greater<int64_t>(width * sizeof(T), kCacheLine) * kSparse >
      size * int64_t{sizeof(T)}) {
    memset(buffer, 0, size * sizeof(Total));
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

}  // namespace
}  // namespace embmods
