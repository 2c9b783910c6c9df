#include "formats/checksum.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <xxhash.h>

#include "core/units.h"

namespace weft {

Checksum::Checksum()
    : state_(XXH3_createState(), [](XXH3_state_s* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

void Checksum::add(std::string_view bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

uint64_t Checksum::value() const { return XXH3_64bits_digest(state_.get()); }

uint64_t checksum_file(const Path& path) {
  File file(path, O_RDONLY);
  Checksum checksum;
  std::string buffer(kMiB, 0);
  while (const size_t count = file.read(buffer)) checksum.add({buffer.data(), count});
  return checksum.value();
}

std::string hex(uint64_t checksum) { return fmt::format("{:016x}", checksum); }

}  // namespace weft
