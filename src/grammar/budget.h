#pragma once

#include <cstdint>

#include "core/error.h"

namespace weft::grammar {

// Bounds the time and the memory of some work. A step is about 10 ns, or 4 bytes.
class Budget {
 public:
  explicit Budget(int64_t steps) : left_(steps) {}

  void spend(size_t steps) {
    left_ -= static_cast<int64_t>(steps);
    if (left_ < 0) {
      refuse("it is too complex to enforce. Use simpler patterns, or fewer alternatives.");
    }
  }

 private:
  int64_t left_;
};

}  // namespace weft::grammar
