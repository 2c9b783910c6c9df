#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "core/files.h"

struct XXH3_state_s;

namespace weft {

// The 64-bit XXH3 of all the bytes added, however they were divided.
class Checksum {
 public:
  Checksum();

  void add(std::string_view bytes);
  void add(int64_t number) { add(bytes_of(std::span(&number, 1))); }
  uint64_t value() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

uint64_t checksum_file(const Path& path);
std::string hex(uint64_t checksum);  // 16 digits.

}  // namespace weft
