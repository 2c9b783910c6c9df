#pragma once

// Where a model's files keep each of its weights. Weights are named as the modules are in
// Transformers' memory, with a matrix for each expert. Files may name them otherwise, and may join
// the experts of a layer in one tensor.

#include "model/config.h"
#include "pretrained/plain_tensors.h"
#include "weights/parameter.h"

namespace weft {

// The default one has each weight in a tensor of its own name, as an adapter's file does.
struct FileLayout {
  // How the family's class saves a new model.
  static FileLayout usual(const ModelConfig& config);
  // How `tensors` hold `weights`, which are all of the model's.
  static FileLayout of(const PlainTensors& tensors, const std::vector<Weight>& weights,
                       const ModelConfig& config);
  static FileLayout from_json(const Settings& json, const ModelConfig& config);
  Json to_json() const;

  // This one, but for what Transformers couldn't load.
  FileLayout loadable(const ModelConfig& config) const;
  std::string stored_name(std::string name) const;

  std::string model_body;  // ModelNames::body.
  std::string body;        // What the files have in its place.
  ExpertLayout experts = ExpertLayout::kSeparate;
  std::vector<std::string> renamed;  // Parts of names that have their other spelling.

  bool operator==(const FileLayout&) const = default;
};

// Adds `weights` to `source`, and takes the tensors that hold them out of `tensors`. Refuses one
// that is missing or has another shape. `place` is the folder, for that message.
void take_weights(RegionSource& source, PlainTensors& tensors, const std::vector<Weight>& weights,
                  const FileLayout& layout, const Path& place);

// The inverse. Joined experts are written one at a time. `source` must outlive the result.
std::vector<TensorToWrite> to_write(const RegionSource& source, const std::vector<Weight>& weights,
                                    const FileLayout& layout, DType dtype);

// What has stood for ModelNames::body, in one family's files and adapters or another's. The second
// is that of a whole language model, whose head is under kWholeModel too.
inline constexpr std::string_view kWholeModel = "language_model.";
inline constexpr std::string_view kKnownBodies[] = {
    "model.language_model.", "language_model.model.", kWholeModel, "backbone.", "model."};

}  // namespace weft
