// ModelFiles' weights: reading them, checking them, and giving new tokens their rows.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/log.h"
#include "core/parallel.h"
#include "formats/checksum.h"
#include "pretrained/checkpoint_files.h"
#include "pretrained/llmc.h"
#include "pretrained/model_files.h"
#include "pretrained/new_tokens.h"
#include "pretrained/peft.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

// Old files carry these, and Transformers passes over them too.
bool is_buffer(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".masked_bias") ||
         name.ends_with(".inv_freq");
}

// Takes the weights out of `stored`.
void add_weights(RegionSource& source, TensorMap& stored, const std::vector<Weight>& weights,
                 const std::string& optional_prefix, const Path& place) {
  for (const Weight& weight : weights) {
    auto entry = stored.extract(weight.name);
    if (!entry && weight.name.starts_with(optional_prefix)) {
      entry = stored.extract(weight.name.substr(optional_prefix.size()));
    }
    if (!entry) {
      const bool fused = std::ranges::any_of(
          stored, [](const auto& other) { return other.first.ends_with("experts.gate_up_proj"); });
      refuse("{} has no tensor `{}`, which its configuration calls for. {}", place.string(),
             weight.name,
             fused ? "Its experts are joined: save it again with Transformers' "
                     "save_original_format=True."
                   : "The two don't belong together.");
    }
    const StoredTensor& found = entry.mapped();
    if (found.shape != weight.stored_shape()) {
      refuse("{}: `{}` has the shape [{}], and the configuration calls for [{}].",
             found.file.string(), found.name, fmt::join(found.shape, ", "),
             fmt::join(weight.stored_shape(), ", "));
    }
    const Tensor values = found.tensor();
    if (values.dtype == DType::kI32) {
      refuse("{}: `{}` holds integers, and weights are fp32, fp16 or bf16.", found.file.string(),
             found.name);
    }
    source.add(weight.whole(), [values, weight] {
      const Tensor stored_values = released_after_use(values);
      return weight.is_transposed() ? transposed(stored_values, values.dtype) : stored_values;
    });
  }
}

RegionSource read_folder(const Path& folder, const ModelConfig& config) {
  TensorMap stored = read_model_weights(folder);
  const ModelNames& names = config.names;
  const std::string embedding = config.embedding().name;
  if (auto head = config.tied ? stored.extract(names.head + ".weight") : TensorMap::node_type()) {
    const auto twin = stored.contains(embedding) ? stored.find(embedding)
                                                 : stored.find(names.embedding + ".weight");
    if (twin == stored.end()) {
      stored[embedding] = head.mapped();
    } else if (bytes_of(released_after_use(twin->second.tensor())) !=
               bytes_of(released_after_use(head.mapped().tensor()))) {
      refuse(
          "{}: the head differs from the embedding, and config.json ties them. Set "
          "tie_word_embeddings to false.",
          head.mapped().file.string());
    }
  }
  RegionSource source;
  add_weights(source, stored, list_weights(config, {}, false), names.body, folder);
  std::erase_if(stored, [](const auto& entry) { return is_buffer(entry.first); });
  if (!stored.empty()) {
    note_once(fmt::format(
        "warning: {} has {} tensors that its config.json doesn't call for, such as `{}`. They are "
        "left out.",
        folder.string(), stored.size(), stored.begin()->first));
  }
  return source;
}

RegionSource read_whole_checkpoint(const Path& checkpoint) {
  const int64_t shards = read_manifest(checkpoint)["shards"];
  for (int64_t i = 0; i < shards; ++i) verify_shard(checkpoint, i);
  return read_checkpoint(checkpoint, kMasterWeights);
}

void add_adapter_file(RegionSource& source, const Path& folder,
                      const std::vector<Weight>& weights) {
  TensorMap stored = read_safetensors(folder / kAdapterWeightsFile);
  add_weights(source, stored, weights, "", folder);
  if (stored.empty()) return;
  refuse("{}: weft adapts the linear layers of attention and MLPs, and `{}` is none of those.",
         (folder / kAdapterWeightsFile).string(), stored.begin()->first);
}

// `table` has the rows that are stored, and gets `vocab` in all. The new ones are the mean row, so
// they change no prediction.
void grow_table(RegionSource& source, const Weight& table, int64_t vocab) {
  if (vocab == table.rows) return;
  Tensor rows = mean_row(source, table);
  rows.rows = vocab - table.rows;
  rows.stride = 0;  // Each is that one row.
  source.add({table.name, table.rows, 0, rows.rows, table.cols},
             [all = converted(rows, DType::kF32)] { return all; });
}

// A trained row that the adapter doesn't have yet starts as the base's.
void start_trained_rows(RegionSource& source, const Weight& table, std::span<const int32_t> ids,
                        size_t stored) {
  if (stored == ids.size()) return;
  Tensor rows = read_rows(source, table, ids.subspan(stored));
  source.add({Lora::rows_name(table.name), static_cast<int64_t>(stored), 0, rows.rows, rows.cols},
             [rows] { return rows; });
}

void require_known_base(const ModelFiles& model) {
  // A hub's commit never changes.
  if (!model.known_base || (!model.base_was_given && !fs::exists(model.name))) return;
  const bool same_config =
      computes_alike(read_config(model.known_base->section("config")), read_config(model.settings));
  if (same_config && model.known_base->text("weights") == model.base_checksum()) return;
  const std::string fault =
      fmt::format("{} was trained on a base with other {} than {} has now.",
                  model.adapter_folder.string(), same_config ? "weights" : "settings", model.name);
  if (!model.base_was_given) refuse("{} Give the right one as --base.", fault);
  note_once(fmt::format("warning: {} It is used all the same, since --base names it.", fault));
}

// Of the tensors and not the files, so that a copy in other shards is the same model.
std::string checksum_of_folder(const Path& path) {
  std::vector<Tensor> tensors;
  for (const auto& [key, stored] : read_model_weights(path)) {
    if (stored.dtype_name == "F32" || stored.dtype_name.ends_with("F16"))
      tensors.push_back(stored.tensor());
  }
  std::vector<uint64_t> sums(tensors.size());
  parallel_for(std::ssize(tensors), 1, [&](int64_t i, int64_t /*end*/) {
    Checksum sum;
    sum.add(bytes_of(released_after_use(tensors[i])));
    sums[i] = sum.value();
  });
  Checksum sum;
  sum.add(bytes_of(std::span(sums)));
  return hex(sum.value());
}

std::string checksum_of_checkpoint(const Path& checkpoint) {
  return hex(checksum_file(shard_path(checkpoint, 0, "json")));
}

}  // namespace

RegionSource ModelFiles::read_weights() const {
  require_known_base(*this);
  ModelConfig stored = config;
  stored.vocab = stored_vocab;
  const bool has_adapter = stored_lora.rank > 0;
  RegionSource source;
  if (!checkpoint.empty() && !has_adapter) {
    source = read_whole_checkpoint(checkpoint);
  } else {
    source = fs::is_directory(path) ? read_folder(path, stored) : read_llmc_weights(path, stored);
  }
  grow_table(source, stored.embedding(), config.vocab);
  if (!config.tied) grow_table(source, stored.head(), config.vocab);
  if (!blank_tokens.empty()) {
    const Tokenizer tokenizer = Tokenizer::load(tokenizer_folder);
    start_blank_rows(source, config.embedding(), tokenizer, blank_tokens);
    if (!config.tied) start_blank_rows(source, config.head(), tokenizer, blank_tokens);
  }

  if (has_adapter && checkpoint.empty()) {
    add_adapter_file(source, adapter_folder, list_weights(config, stored_lora, true));
  } else if (has_adapter) {
    source.add_all(read_whole_checkpoint(checkpoint));
  }
  start_trained_rows(source, config.embedding(), lora.embedding_tokens,
                     stored_lora.embedding_tokens.size());
  start_trained_rows(source, config.head(), lora.head_tokens, stored_lora.head_tokens.size());
  return source;
}

const std::string& ModelFiles::base_checksum() const {
  if (!known_checksum.empty()) return known_checksum;
  if (!checkpoint.empty() && stored_lora.rank == 0)
    return known_checksum = checksum_of_checkpoint(checkpoint);
  return known_checksum =
             fs::is_directory(path) ? checksum_of_folder(path) : hex(checksum_file(path));
}

std::string ModelFiles::adapter_checksum() const {
  if (stored_lora.rank == 0) return "";
  return checkpoint.empty() ? hex(checksum_file(adapter_folder / kAdapterWeightsFile))
                            : checksum_of_checkpoint(checkpoint);
}

}  // namespace weft
