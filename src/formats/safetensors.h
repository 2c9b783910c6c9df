#pragma once

// Hugging Face's weight files: the header's length in 8 bytes, a JSON header, then the tensors.

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/files.h"

namespace weft {

constexpr char kWeightsFile[] = "model.safetensors";
constexpr char kWeightsIndexFile[] = "model.safetensors.index.json";

struct StoredTensor {
  Path file;
  std::string name;
  std::string dtype_name;  // As the file spells it: "BF16".
  std::vector<int64_t> shape;
  Memory memory;  // In the mapped file, and perhaps not aligned.

  // A matrix view: all dimensions but the last become the rows. Refuses a dtype other than F32,
  // F16, BF16 and I32. A file may hold others, such as the masks in old GPT-2 files.
  Tensor tensor() const;
  // One row of bytes, whatever its dtype. They are typed as e4m3.
  Tensor bytes() const;
};

// The same view of a mapped file, whose pages leave this process's memory when its last copy is
// destroyed. Loading a model thus never holds more of its files than one tensor.
Tensor released_after_use(const Tensor& mapped);

using TensorMap = std::map<std::string, StoredTensor>;

TensorMap read_safetensors(const Path& file);

// model.safetensors, or else the shards that the index names.
TensorMap read_model_weights(const Path& folder);

// Tensor name to shard. Every shard is a plain name, so it lies beside the index.
std::map<std::string, std::string> read_weights_index(const Path& index);

// The names of a folder's weight files: those that Transformers would write, or that its index
// names.
std::vector<Path> weights_files_in(const Path& folder);

// Says why a folder or repository with only PyTorch's pickled weights can't be used.
[[noreturn]] void refuse_pickled_weights(std::string_view model);

struct TensorToWrite {
  // `values` gives a host tensor with that many elements. It is called once, in the list's order,
  // and the result is converted to `type` and dropped before the next call.
  TensorToWrite(std::string key, DType type, std::vector<int64_t> sizes,
                std::function<Tensor()> values);
  // The same in `count` equal parts, for a tensor that is too large to hold.
  TensorToWrite(std::string key, DType type, std::vector<int64_t> sizes, int64_t count,
                std::function<Tensor(int64_t part)> values);
  // A copy, byte for byte.
  TensorToWrite(std::string key, const StoredTensor& stored);

  std::string name, dtype_name;
  std::vector<int64_t> shape;
  int64_t bytes = 0, parts = 1;
  DType dtype;  // What the parts are converted to.
  std::function<Tensor(int64_t part)> fetch;
};

// Atomic and synced. The same tensors give the same bytes. Returns checksum_file(file).
uint64_t write_safetensors(const Path& file, const std::vector<TensorToWrite>& tensors);

// One file, or shards and an index, as Transformers writes them, into a folder that has neither.
void write_model_weights(const Path& folder, const std::vector<TensorToWrite>& tensors,
                         int64_t shard_bytes = 5'000'000'000);

}  // namespace weft
