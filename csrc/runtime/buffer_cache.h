// Keeps freed CPU outputs for reuse: fresh memory costs more in page faults than filling it does.
#pragma once

#include <cstddef>
#include <cstdint>

namespace embmods::buffer_cache {

// False where the cache is off, and for sizes that no machine has.
bool serves(size_t bytes);

// Returns memory aligned to a cache line, or null where the system has none.
void* take(size_t bytes);
void give_back(void* data);

void clear();
int64_t cached_bytes();
// Returns the previous limit.
int64_t set_limit(int64_t bytes);

}  // namespace embmods::buffer_cache
