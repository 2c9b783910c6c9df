// ModelFiles' weights: reading them, checking them, and giving new tokens their rows.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/log.h"
#include "formats/checksum.h"
#include "pretrained/checkpoint_files.h"
#include "pretrained/llmc.h"
#include "pretrained/model_files.h"
#include "pretrained/new_tokens.h"
#include "pretrained/peft.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

RegionSource read_whole_checkpoint(const Path& checkpoint) {
  const int64_t shards = read_manifest(checkpoint)["shards"];
  for (int64_t i = 0; i < shards; ++i) verify_shard(checkpoint, i);
  return read_checkpoint(checkpoint, kMasterWeights);
}

void add_adapter_file(RegionSource& source, const Path& folder, const ModelConfig& base,
                      const std::vector<Weight>& weights) {
  PlainTensors stored = read_adapter_tensors(folder / kAdapterWeightsFile, base);
  take_weights(source, stored, weights, {}, folder);
  if (stored.empty()) return;
  refuse("{}: weft adapts the linear layers of attention and MLPs, and `{}` is none of those.",
         (folder / kAdapterWeightsFile).string(), stored.begin()->first);
}

// Gives each weight that has a row for every token the rows of the new ones. They are the mean row,
// so they change no prediction.
void grow_tables(RegionSource& source, const ModelConfig& stored, const ModelConfig& grown) {
  const std::vector<Weight> before = list_weights(stored, {}, false);
  const std::vector<Weight> after = list_weights(grown, {}, false);
  for (size_t i = 0; i < before.size(); ++i) {
    const Weight& table = before[i];
    if (after[i].rows == table.rows) continue;
    Tensor rows = mean_row(source, table);
    rows.rows = after[i].rows - table.rows;
    rows.stride = 0;  // Each is that one row.
    source.add({table.name, table.rows, 0, rows.rows, table.cols},
               [all = converted(rows, DType::kF32)] { return all; });
  }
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
    inheritance = Inheritance::load(checkpoint / kDescriptionFolder, stored);
  } else if (fs::is_directory(path)) {
    FolderWeights folder = read_folder(path, settings, stored);
    source = std::move(folder.weights);
    inheritance = std::move(folder.rest);
  } else {
    source = read_llmc_weights(path, stored);
  }
  if (config.vocab != stored_vocab) grow_tables(source, stored, config);
  if (!blank_tokens.empty()) {
    const Tokenizer tokenizer = Tokenizer::load(tokenizer_folder);
    start_blank_rows(source, config.embedding(), tokenizer, blank_tokens);
    if (!config.tied) start_blank_rows(source, config.head(), tokenizer, blank_tokens);
  }

  if (has_adapter && checkpoint.empty()) {
    add_adapter_file(source, adapter_folder, config, list_weights(config, stored_lora, true));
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
             fs::is_directory(path) ? checksum_of_folder(path, settings) : hex(checksum_file(path));
}

std::string ModelFiles::adapter_checksum() const {
  if (stored_lora.rank == 0) return "";
  return checkpoint.empty() ? hex(checksum_file(adapter_folder / kAdapterWeightsFile))
                            : checksum_of_checkpoint(checkpoint);
}

}  // namespace weft
