// The input is a .npy file. Its values must lie inside it, and be readable as their type.

#include "formats/npy.h"

#include "fuzz/targets.h"

void weft::fuzz::npy(std::string_view bytes) {
  const Tensor tensor = read_npy(InputFile(bytes).path);
  if (bytes.find(bytes_of(tensor)) == bytes.npos) fail("the values are not in the file");
  converted(tensor, tensor.dtype == DType::kI32 ? DType::kI32 : DType::kF32);
}
