#pragma once

// The weights in a Hugging Face folder, and what else it holds that a fine-tune must hand on.

#include "pretrained/file_layout.h"

namespace weft {

// What a whole model that weft writes has from the files that it began with.
struct Inheritance {
  FileLayout layout;
  // Those that the text model doesn't use, such as a vision tower's, under their stored names.
  PlainTensors tensors;

  // To and from a checkpoint's description, so that a checkpoint needs no other files.
  void save(const Path& folder, const ModelConfig& config, DType dtype) const;
  static Inheritance load(const Path& folder, const ModelConfig& config);

  // The tensors as they are stored, but for quantized ones, which become `dtype`.
  std::vector<TensorToWrite> tensors_to_write(DType dtype) const;
};

struct FolderWeights {
  RegionSource weights;
  Inheritance rest;
};

// `json` is the folder's config.json. Warns of tensors that seem to belong to another.
FolderWeights read_folder(const Path& folder, const Settings& json, const ModelConfig& config);

// Of the tensors and not the files, so that a copy in other shards is the same model.
std::string checksum_of_folder(const Path& folder, const Settings& json);

// Empty if the files aren't quantized.
Settings quantization_of(const Settings& json);

}  // namespace weft
