#pragma once

#include "formats/hub.h"
#include "formats/safetensors.h"
#include "model/config.h"
#include "model/lora.h"
#include "parallel/parameter.h"

namespace weft {

// What --model names: a Hugging Face folder or hub name, a PEFT adapter and its base, or an llm.c
// file. Opening reads the configuration alone.
struct ModelFiles {
  static ModelFiles open(const std::string& name, Need need);

  // The model's weights, and its adapter's. Refuses one that is missing or has another shape.
  RegionSource read_weights() const;

  // For a new model: takes its first and last tokens from the tokenizer, not from the
  // configuration.
  void adopt_tokenizers_tokens();
  // Refuses a tokenizer from elsewhere that would split text differently beside this config.json.
  void require_tokenizer_fits() const;

  // Writes a folder that Transformers loads, or one that PEFT loads, with the tokenizer.
  void write_model(const Path& out, const RegionSource& weights, DType dtype) const;
  void write_adapter(const Path& out, const RegionSource& weights) const;

  std::string name;  // Of the base model, as an adapter refers to it.
  Path path;         // Its folder, or its llm.c file.
  Settings settings;
  ModelConfig config;
  Lora lora;
  Path adapter_folder;                       // Empty if there is no adapter.
  Path tokenizer_folder;                     // There may be no tokenizer in it.
  std::optional<std::string> chat_template;  // To be written in place of the folder's.
  Path generation_file;                      // There may be none.
  std::vector<int32_t> turn_ends;            // To be added to the tokens that it stops at.
};

// All of a model's weights: the adapter's, or the others.
std::vector<Weight> list_weights(const ModelConfig& config, const Lora& lora, bool of_adapter);

// Of the files that write_model() and write_adapter() write: removes them, and names one that is
// there, or gives "".
void remove_model_files(const Path& folder);
std::string model_file_in(const Path& folder);

}  // namespace weft
