// ModelFiles' weights: reading them, checking them, and giving new tokens their rows.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/log.h"
#include "formats/checksum.h"
#include "pretrained/checkpoint_files.h"
#include "pretrained/llmc.h"
#include "pretrained/merging.h"
#include "pretrained/model_files.h"
#include "pretrained/new_tokens.h"
#include "pretrained/peft.h"
#include "pretrained/quantizing.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

RegionSource read_whole_checkpoint(const Path& checkpoint) {
  const int64_t shards = read_manifest(checkpoint)["shards"];
  for (int64_t i = 0; i < shards; ++i) verify_shard(checkpoint, i);
  return read_checkpoint(checkpoint, kMasterWeights);
}

// An adapter has untied the head, which starts as the embedding.
void copy_embedding_to_head(RegionSource& source, const ModelConfig& stored) {
  const Weight table = stored.embedding();
  source.add_in_parts(
      {stored.names.head + ".weight", 0, 0, table.rows, table.cols},
      [base = std::make_shared<const RegionSource>(source), name = table.name](Region part) {
        part.name = name;
        return base->read(part, base->dtype_of(name));
      });
}

// If `table` has a row for each token, the new tokens' are the mean row, which changes no
// prediction.
void grow_table(RegionSource& source, const Weight& table) {
  const int64_t stored = source.rows_of(table.name);
  if (stored >= table.rows) return;
  Tensor rows = mean_row(source, {table.name, stored, table.cols});
  rows.rows = table.rows - stored;
  rows.stride = 0;  // Each is that one row.
  source.add({table.name, stored, 0, rows.rows, table.cols},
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

std::string checksum_of_checkpoint(const Path& checkpoint) {
  return hex(checksum_file(shard_path(checkpoint, 0, "json")));
}

}  // namespace

RegionSource ModelFiles::read_weights() const {
  require_known_base(*this);
  ModelConfig stored = config;
  stored.vocab = stored_vocab;
  stored.tied = stored_tied;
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
  if (stored.tied && !config.tied) copy_embedding_to_head(source, stored);
  if (has_adapter) {
    source.add_all(checkpoint.empty() ? read_adapter_weights(adapter_folder, config, stored_lora)
                                      : read_whole_checkpoint(checkpoint));
  }

  if (config.vocab != stored_vocab || !stored_lora.saved_weights.empty()) {
    for (const Weight& weight : list_weights(config, {}, false)) grow_table(source, weight);
  }
  if (!blank_tokens.empty()) {
    const Tokenizer tokenizer = Tokenizer::load(tokenizer_folder);
    start_blank_rows(source, config.embedding(), tokenizer, blank_tokens);
    if (!config.tied) start_blank_rows(source, config.head(), tokenizer, blank_tokens);
  }
  if (quantize != Quantize::kNone) source = quantized(source, quantize, config, lora);
  if (lora.dora && !has_adapter) start_magnitudes(source, config, lora);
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
