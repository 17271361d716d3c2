// Memory straight from the system, so that it goes back there whatever malloc the process uses.
#pragma once

#include <cstdint>

namespace embmods {

// Callers take turns.
class Pages {
 public:
  // Returns null if the system has none.
  void* take(int64_t bytes);
  static void give_back(void* start, int64_t bytes);
  // Gives back what is left of the huge page that was begun last.
  void trim();

 private:
  char* unused_ = nullptr;
  int64_t unused_bytes_ = 0;
};

}  // namespace embmods
