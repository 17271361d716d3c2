#include "runtime/plan_cache.h"

#include <pthread.h>

namespace embmods::plan_cache {
namespace {

// Beyond this, all are forgotten. Models use far less, unless their settings change all the time.
constexpr int64_t kLimitBytes = 16 << 20;

uint64_t hash_of(IntArrayRef key) {
  const auto mix = [](uint64_t hash, uint64_t first, uint64_t second) {
    return (hash + first + std::rotl(second, 32)) * 0x9e3779b97f4a7c15;
  };
  uint64_t a = 0, b = 0, c = 0, d = 0;  // Four chains, which do not wait for each other.
  const int64_t* at = key.begin();
  for (; key.end() - at >= 8; at += 8) {
    a = mix(a, at[0], at[1]), b = mix(b, at[2], at[3]), c = mix(c, at[4], at[5]),
    d = mix(d, at[6], at[7]);
  }
  for (; at != key.end(); ++at) a = mix(a, *at, 0);
  return a + 3 * std::rotl(b, 16) + 5 * std::rotl(c, 32) + 7 * std::rotl(d, 48);
}

struct Entry {
  std::vector<int64_t> key;
  Plan plan;
};

struct Cache {
  std::mutex mutex;
  std::unordered_map<uint64_t, Entry> entries;
  int64_t bytes = 0;

  void forget() {
    entries = decltype(entries)();
    bytes = 0;
  }
};

// Never destroyed, since other threads may call during exit.
Cache& cache() {
  static Cache* const instance = [] {
    const auto unlock = [] { cache().mutex.unlock(); };
    pthread_atfork([] { cache().mutex.lock(); }, unlock, unlock);
    return new Cache;
  }();
  return *instance;
}

}  // namespace

Plan find(IntArrayRef key) {
  const uint64_t hash = hash_of(key);
  std::lock_guard lock(cache().mutex);
  const auto found = cache().entries.find(hash);
  return found != cache().entries.end() && key.equals(found->second.key) ? found->second.plan
                                                                         : nullptr;
}

void keep(IntArrayRef key, Plan plan, int64_t plan_bytes) {
  const int64_t bytes = plan_bytes + sizeof(Entry) + key.size() * sizeof(int64_t);
  if (bytes > kLimitBytes / 2) return;
  const uint64_t hash = hash_of(key);
  std::lock_guard lock(cache().mutex);
  if (cache().bytes + bytes > kLimitBytes) cache().forget();
  cache().entries[hash] = {key.vec(), std::move(plan)};
  cache().bytes += bytes;
}

void clear() {
  std::lock_guard lock(cache().mutex);
  cache().forget();
}

}  // namespace embmods::plan_cache
