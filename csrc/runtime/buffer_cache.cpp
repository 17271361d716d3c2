#include "runtime/buffer_cache.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <string>

#include "runtime/pages.h"

#if defined(__GLIBC__)
#include <malloc.h>
#endif

namespace embmods::buffer_cache {
namespace {

// Sizes are rounded up to 4, 5, 6 or 7 times a power of two, so that near sizes share buffers.
constexpr int kClassesPerDoubling = 4;
constexpr int kNumClasses = 42 * kClassesPerDoubling;
constexpr int64_t kSmallest = 256;
// Smaller buffers come from malloc.
constexpr int64_t kMapFrom = 64 << 10;
constexpr uint64_t kLately = 256;  // In buffers taken and given back.

int64_t capacity(int size_class) {
  return (kSmallest / 4 * (4 + size_class % 4)) << (size_class / 4);
}

int class_for(int64_t bytes) {
  if (bytes <= kSmallest) return 0;
  const uint64_t below = (bytes - 1) / (kSmallest / 4);
  const int doublings = std::bit_width(below) - 3;
  return 4 * doublings + static_cast<int>(below >> doublings) - 3;
}

// Stands in front of each buffer, and links it into its class's ring while it is free.
struct alignas(64) Header {
  Header* newer = this;
  Header* older = this;
  uint64_t freed_at = 0;
  int size_class = 0;
};

int64_t footprint(int size_class) {
  return capacity(size_class) + sizeof(Header);
}

void release(Header* header) {
  const int64_t bytes = footprint(header->size_class);
  if (bytes < kMapFrom) {
    std::free(header);
  } else {
    Pages::give_back(header, bytes);
  }
}

// The least of the machine's memory, the address space limit and the control groups' limits.
uint64_t usable_memory() {
  uint64_t least = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  if (rlimit limit; getrlimit(RLIMIT_AS, &limit) == 0)
    least = std::min<uint64_t>(least, limit.rlim_cur);
  const auto obey = [&](const std::string& file) {
    if (uint64_t limit; std::ifstream(file) >> limit) least = std::min(least, limit);
  };
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    std::string group = line.substr(line.rfind(':') + 1) + "/";
    for (size_t end; (end = group.rfind('/')) != std::string::npos;) {
      group.resize(end);
      obey("/sys/fs/cgroup" + group + "/memory.max");
      obey("/sys/fs/cgroup/memory" + group + "/memory.limit_in_bytes");
    }
  }
  return least;
}

int64_t default_limit() {
  const char* setting = std::getenv("EMBMODS_CACHE_BYTES");
  if (!setting || !*setting) return std::min(usable_memory() / 16, uint64_t{4} << 30);
  char* rest = nullptr;
  const int64_t bytes = std::strtoll(setting, &rest, 10);
  if (*rest || bytes < 0) {
    throw std::invalid_argument(std::string("EMBMODS_CACHE_BYTES is '") + setting +
                                "', expected a number of bytes");
  }
  return bytes;
}

struct Cache {
  std::mutex mutex;
  std::atomic<int64_t> limit = default_limit();
  int64_t bytes = 0;
  uint64_t clock = kLately;
  uint64_t asked_at[kNumClasses] = {};
  Header rings[kNumClasses];  // ring.older is a class's newest buffer, ring.newer its oldest.

  Pages pages;

  Header* allocate(int size_class) {
    const int64_t size = footprint(size_class);
    void* memory = size < kMapFrom ? std::aligned_alloc(alignof(Header), size) : pages.take(size);
    return memory ? new (memory) Header{.size_class = size_class} : nullptr;
  }

  void push(Header* header) {
    Header& ring = rings[header->size_class];
    header->freed_at = ++clock;
    header->newer = &ring;
    header->older = ring.older;
    ring.older = ring.older->newer = header;
    bytes += footprint(header->size_class);
  }

  Header* remove(Header* header) {
    header->newer->older = header->older;
    header->older->newer = header->newer;
    bytes -= footprint(header->size_class);
    return header;
  }

  void shrink_to(int64_t target) {
    while (bytes > target) {
      Header* oldest = nullptr;
      for (Header& ring : rings) {
        if (ring.newer != &ring && (!oldest || ring.newer->freed_at < oldest->freed_at)) {
          oldest = ring.newer;
        }
      }
      release(remove(oldest));
    }
  }
};

// Never destroyed, since tensors may be freed during exit.
Cache& cache() {
  static Cache* const instance = [] {
    auto* created = new Cache;
    // A child must not inherit the lock from a thread that it does not have.
    const auto unlock = [] { cache().mutex.unlock(); };
    pthread_atfork([] { cache().mutex.lock(); }, unlock, unlock);
    return created;
  }();
  return *instance;
}

}  // namespace

bool serves(size_t bytes) {
  return bytes > 0 && bytes <= static_cast<size_t>(capacity(kNumClasses - 1)) && cache().limit > 0;
}

void* take(size_t bytes) {
  Cache& state = cache();
  const int best = class_for(bytes);
  std::lock_guard lock(state.mutex);
  state.asked_at[best] = ++state.clock;
  // Of the buffers of up to twice the size, the one freed last is likeliest to be in the
  // processor's cache. A new one also fits the larger sizes that were asked for lately. Both let
  // calls of changing sizes settle on few buffers.
  Header* newest = nullptr;
  int roomiest = best;
  for (int c = best; c < std::min(best + kClassesPerDoubling, kNumClasses); ++c) {
    if (state.asked_at[c] + kLately > state.clock && footprint(c) <= state.limit) roomiest = c;
    Header& ring = state.rings[c];
    if (ring.older != &ring && (!newest || ring.older->freed_at > newest->freed_at))
      newest = ring.older;
  }
  Header* header = newest ? state.remove(newest) : state.allocate(roomiest);
  return header ? header + 1 : nullptr;
}

void give_back(void* data) {
  Header* header = static_cast<Header*>(data) - 1;
  if (footprint(header->size_class) > cache().limit) return release(header);
  std::lock_guard lock(cache().mutex);
  cache().push(header);
  cache().shrink_to(cache().limit);
}

void clear() {
  std::lock_guard lock(cache().mutex);
  cache().shrink_to(0);
  cache().pages.trim();
  cache().clock +=
      kLately;  // Also, a retry for want of memory then asks for no more than it needs.
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

int64_t cached_bytes() {
  std::lock_guard lock(cache().mutex);
  return cache().bytes;
}

int64_t set_limit(int64_t bytes) {
  std::lock_guard lock(cache().mutex);
  cache().shrink_to(bytes);
  return cache().limit.exchange(bytes);
}

}  // namespace embmods::buffer_cache
