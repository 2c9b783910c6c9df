// Trains a LoRA adapter: fine_tune MODEL DATA OUT [options of weft train]

#include <weft/fine_tune.h>

#include <cstdio>
#include <stdexcept>

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("give a model, a file of data, and a folder to write.");
  const weft::FineTuneResult result = weft::fine_tune({.model = argv[1],
                                                       .data = {argv[2]},
                                                       .out = argv[3],
                                                       .lora = 16,
                                                       .lr = 1e-3,
                                                       .more = {argv + 4, argv + argc}});
  std::printf("loss %.6f after %ld steps\n", result.loss, static_cast<long>(result.steps));
  return 0;
} catch (const std::runtime_error& error) {
  std::fprintf(stderr, "fine_tune: %s\n", error.what());
  return 1;
}
