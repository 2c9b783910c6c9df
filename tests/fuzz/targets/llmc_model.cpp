// The input is one of llm.c's models. Each weight must begin inside it.

#include "fuzz/targets.h"
#include "pretrained/llmc.h"

void weft::fuzz::llmc_model(std::string_view bytes) {
  const InputFile input(bytes);
  const RegionSource weights =
      read_llmc_weights(input.path, read_config(read_llmc_config(input.path)));
  for (const std::string& name : weights.names()) {
    if (name.empty()) continue;  // The embedding's padding, which may have no rows.
    const Tensor first = weights.read({name, 0, 0, 1, 1}, weights.dtype_of(name));
    if (bytes.find(bytes_of(first)) == bytes.npos) fail("{} is not in the file", name);
  }
}
