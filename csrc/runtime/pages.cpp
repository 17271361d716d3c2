#include "runtime/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <utility>

namespace embmods {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kSharedBytes = 8 * kHugePage;

int64_t in_whole_pages(int64_t bytes) {
  static const int64_t page = sysconf(_SC_PAGESIZE);
  return (bytes + page - 1) / page * page;
}

char* map_from_huge_page(int64_t bytes) {
  void* mapped =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const int64_t skipped = -reinterpret_cast<intptr_t>(mapped) & (kHugePage - 1);
  char* const start = static_cast<char*>(mapped) + skipped;
  if (skipped > 0) munmap(mapped, skipped);
  munmap(start + bytes, kHugePage - skipped);
#if defined(MADV_HUGEPAGE)
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return start;
}

}  // namespace

// Buffers smaller than a huge page share some, since a call may write many of them.
void* Pages::take(int64_t bytes) {
  bytes = in_whole_pages(bytes);
  if (bytes >= kHugePage) return map_from_huge_page(bytes);
  if (bytes > unused_bytes_) {
    trim();
    unused_ = map_from_huge_page(kSharedBytes);
    if (!unused_) return nullptr;
    unused_bytes_ = kSharedBytes;
  }
  unused_bytes_ -= bytes;
  return std::exchange(unused_, unused_ + bytes);
}

void Pages::give_back(void* start, int64_t bytes) {
  munmap(start, bytes);
}

void Pages::trim() {
  if (unused_bytes_ > 0) munmap(unused_, unused_bytes_);
  unused_bytes_ = 0;
}

}  // namespace embmods
