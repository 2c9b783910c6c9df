#include "fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  weft::fuzz::accepts(weft::fuzz::WEFT_FUZZ_TARGET, weft::bytes_of(std::span(data, size)));
  return 0;
}
