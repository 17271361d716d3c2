// Helpers for cpu/ files, which are compiled once for each vector width.
#pragma once

#include <atomic>

#include "common/element.h"
#include "common/kernel.h"

namespace embmods {
namespace {  // Keeps each width's code apart.

constexpr Target kTarget = Target::EMBMODS_TARGET;
constexpr int64_t kVectorBytes = kTarget == Target::avx512 ? 64 : kTarget == Target::avx2 ? 32 : 16;
constexpr int64_t kCacheLine = 64;

// Calls `body(share)` for each share, in parallel. Returns whether every call returned true.
template <class Body>
bool all_shares(int64_t shares, Body&& body) {
  if (shares == 1) return body(int64_t{0});
  std::atomic<bool> ok{true};
  auto checked = [&](int64_t share) {
    if (!body(share)) ok.store(false, std::memory_order_relaxed);
  };
  run_shares(
      shares,
      [](void* context, int64_t share) { (*static_cast<decltype(checked)*>(context))(share); },
      &checked);
  return ok.load();
}

// Where share number `share` of `total` things begins.
inline int64_t share_start(int64_t total, int64_t share, int64_t shares) {
  return total / shares * share + lesser(total % shares, share);
}

// Calls `body` with a plain pointer where `ints` is dense, so that its loops vectorise.
template <class Body>
auto with_ints(const Ints& ints, Body&& body) {
  if (ints.stride != 1) return body(ints);
  if (ints.wide) return body(static_cast<const int64_t*>(ints.data));
  return body(static_cast<const int32_t*>(ints.data));
}

}  // namespace
}  // namespace embmods
