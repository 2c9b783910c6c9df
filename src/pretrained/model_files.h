#pragma once

#include "formats/hub.h"
#include "formats/safetensors.h"
#include "model/config.h"
#include "model/lora.h"
#include "pretrained/model_folder.h"
#include "pretrained/quantize_option.h"

namespace weft {

constexpr char kModelConfigFile[] = "config.json";
constexpr char kGenerationFile[] = "generation_config.json";

// What --model names: a Hugging Face folder or hub name, a PEFT adapter and its base, a checkpoint
// of either, or an llm.c file. Opening reads the configuration alone.
struct ModelFiles {
  // `base` is another place for an adapter's base.
  static ModelFiles open(const std::string& name, Need need, const std::string& base = "");

  // The model's weights, and its adapter's. Refuses one that is missing or has another shape, and
  // a base that isn't the adapter's.
  RegionSource read_weights() const;
  // Each reads all the weights that it covers. The second is "" without a stored adapter.
  const std::string& base_checksum() const;
  std::string adapter_checksum() const;

  // What read_weights() rounds the frozen matrices to, unless the files are so already. Under
  // kNone, those of quantized files are held dequantized. Without a call, they are held as the
  // files have them, or as an adapter was trained.
  void set_quantize(Quantize wanted);

  // Both grow the vocabulary if the tokenizer has more tokens than the model has rows.
  void take_tokenizer(const Path& folder);
  void add_tokens(const std::vector<std::string>& texts);
  // For a new model, which has no vision tower: leaves only the text model of a wrapper.
  void unwrap();
  // For a new model: takes its first and last tokens from the tokenizer, not from the
  // configuration.
  void adopt_tokenizers_tokens();
  // Refuses a tokenizer from elsewhere that would split text differently beside this config.json.
  void require_tokenizer_fits() const;

  std::string name;  // Of the base model, as an adapter refers to it.
  Path path;         // Its folder, or its llm.c file.
  Settings settings;
  ModelConfig config;
  Lora lora;
  Path adapter_folder;                       // Empty if there is no adapter.
  Path checkpoint;                           // If set, it has the adapter's weights, or else all.
  Path tokenizer_folder;                     // There may be no tokenizer in it.
  std::optional<std::string> chat_template;  // To be written in place of the folder's.
  Path generation_file;                      // There may be none.
  std::vector<int32_t> turn_ends;            // To be added to the tokens that it stops at.
  std::vector<int32_t> added_tokens;         // By add_tokens() and take_tokenizer().
  int32_t first_new_token = INT32_MAX;       // The model's own tokenizer has none from here on.
  std::vector<int32_t> blank_tokens;  // Ascending. read_weights() gives their rows a new start.

  Quantize quantize = Quantize::kNone;

  // What the files hold, where `config` and `lora` may have changed since.
  int64_t stored_vocab = 0;
  bool stored_tied = false;
  Lora stored_lora;
  Quantization stored_quantization;
  std::optional<Settings> known_base;  // What the adapter says of the base that it was trained on.
  bool base_was_given = false;
  mutable std::string known_checksum;   // base_checksum(), once it has been computed.
  mutable Inheritance inheritance;      // The family's usual layout, until read_weights().
  std::shared_ptr<const Path> scratch;  // Holds the tokenizer after add_tokens().
};

// All of a model's weights: the adapter's, or the others.
std::vector<Weight> list_weights(const ModelConfig& config, const Lora& lora, bool of_adapter);

// The files in `folder` that make up its tokenizer and chat templates.
std::vector<Path> tokenizer_files_in(const Path& folder);
// Those that say how a multimodal model's images, sound and video are prepared.
std::vector<Path> processor_files_in(const Path& folder);

}  // namespace weft
