// The input is a file of weights. Each tensor must lie inside it.

#include "formats/safetensors.h"

#include "fuzz/targets.h"

void weft::fuzz::safetensors(std::string_view bytes) {
  for (const auto& [name, stored] : read_safetensors(InputFile(bytes).path)) {
    if (bytes.find(bytes_of(stored.tensor())) == bytes.npos) fail("{} is not in the file", name);
  }
}
