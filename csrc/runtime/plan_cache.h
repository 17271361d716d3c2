// A bounded memory of plans, by the numbers that they were made from. Safe across threads and fork.
#pragma once

#include "runtime/torch.h"

namespace embmods::plan_cache {

using Plan = std::shared_ptr<const void>;

// Returns null for a key that is not known.
Plan find(IntArrayRef key);
void keep(IntArrayRef key, Plan plan, int64_t plan_bytes);
void clear();

}  // namespace embmods::plan_cache
