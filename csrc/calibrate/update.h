// What those who read the tables need to know of updates.
#pragma once

#include <c10/util/FunctionRef.h>

namespace embmods {

// Returns `read()`. If an update overlapped it, reads again while updates wait.
bool read_between_updates(c10::function_ref<bool()> read);

}  // namespace embmods
