#include "train/identity.h"

#include "core/error.h"
#include "formats/checksum.h"
#include "model/blocks.h"

namespace weft {
namespace {

std::string words_for(const std::string& key) {
  static const Description kWords = {{"model", "the model's configuration"},
                                     {"shapes", "the model's configuration"},
                                     {"weights", "the weights of --model"},
                                     {"all_weights", "the weights of --model"},
                                     {"lora", "the --lora options"},
                                     {"lora_scale", "the --lora options"},
                                     {"shards", "--data"},
                                     {"data", "--data, --eval-split or --seq"},
                                     {"seed", "--seed"},
                                     {"shuffle", "--no-shuffle"}};
  return kWords.contains(key) ? kWords.at(key) : key;
}

Checksum sum_of_shapes(const std::vector<Weight>& weights) {
  Checksum sum;
  for (const Weight& weight : weights)
    sum.add(fmt::format("{} {} {}", weight.name, weight.rows, weight.cols));
  return sum;
}

// All that a checkpoint of version 1 knows of its configuration, which had standard blocks.
std::string version_1_fingerprint(const ModelConfig& c) {
  const auto* block = c.layers[0].as<StandardBlock>();
  if (block == nullptr) return "";
  const RopeConfig rope = block->attention.rope.value_or(RopeConfig());
  const RouterSpec& router = block->experts.router;
  Checksum sum = sum_of_shapes(list_weights(c, {}, false));
  sum.add(fmt::format("{} {} {} {} {} {} {} {} {}", block->attention.heads, block->norm.eps,
                      static_cast<int>(block->mlp.activation), rope.scaling, rope.theta,
                      rope.factor, router.routing.chosen, router.normalize, c.tied));
  if (rope.scaling == "llama3" || rope.scaling == "yarn") sum.add(rope.trained_positions);
  for (const LayerSpec& layer : c.layers) sum.add(layer.as<StandardBlock>()->attention.window);
  return hex(sum.value());
}

// One row of each of the first and last weights: enough to tell a base model from its fine-tunes,
// and little for every rank to read.
void add_sample(Checksum& sum, const RegionSource& start, const std::vector<Weight>& weights) {
  constexpr size_t kEachEnd = 32;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Weight& w = weights[i];
    if ((i < kEachEnd || i + kEachEnd >= weights.size()) && start.has(w.name))
      sum.add(bytes_of(start.read({w.name, w.rows / 2, 0, 1, w.cols}, DType::kF32)));
  }
}

std::string scales_of(const Lora& lora) {
  const std::string rule = lora.rank_stabilized ? "rslora" : "plain";
  Checksum sum;
  for (const auto& [name, size] : lora.sizes) sum.add(fmt::format("{} {}", name, size.alpha));
  return lora.sizes.empty() ? rule : rule + " " + hex(sum.value());
}

}  // namespace

Identity sampled_identity(const TrainerSettings& settings, const RegionSource& start,
                          bool from_scratch, const Dataset& dataset, const DataOptions& data) {
  const ModelConfig& model = settings.model;
  const Lora& lora = settings.lora;
  const std::vector<Weight> base = list_weights(model, {}, false);
  const std::vector<Weight> factors = list_weights(model, lora, true);
  Checksum weights;
  add_sample(weights, start, base);
  add_sample(weights, start, factors);
  return {{"shapes", hex(sum_of_shapes(base).value())},
          {"weights", from_scratch ? "random" : hex(weights.value())},
          {"lora", lora.rank == 0
                       ? "none"
                       : fmt::format("{} {}", hex(sum_of_shapes(factors).value()), lora.alpha)},
          {"lora_scale", scales_of(lora)},
          {"data", hex(dataset.fingerprint())},
          {"seed", std::to_string(data.seed)},
          {"shuffle", data.shuffle ? "yes" : "no"}};
}

Description in_users_words(const Identity& identity, const Settings& config) {
  Checksum settings;
  settings.add(to_json_line(config.json()));
  Description job = {{words_for("model"), hex(settings.value())}};
  for (const auto& [key, value] : identity) job[words_for(key)] += value;
  return job;
}

void require_same_run(const RunState& stored, const Identity& given, const ModelFiles& files,
                      const Path& out, bool allows_new_data) {
  const auto refuse_change = [&](const std::string& key, std::string_view more) {
    refuse(
        "{} can't be resumed, because {} changed since its checkpoint. Give what that run had, or "
        "another --out.{}",
        out.string(), words_for(key), more);
  };
  if (stored.config && !computes_alike(read_config(*stored.config), read_config(files.settings)))
    refuse_change("model", "");
  for (const auto& [key, value] : stored.job) {
    if (given.contains(key) && given.at(key) == value) continue;
    if (key == "model" && value == version_1_fingerprint(files.config)) continue;
    if (key != "data" && key != "shards") refuse_change(key, "");
    if (allows_new_data) continue;
    refuse_change(
        key, fmt::format(" {}--new-data goes on with its weights and optimizer state all the same.",
                         stored.config ? ""
                                       : "Or else this release reads that data more exactly than "
                                         "the one that began the run. "));
  }
}

}  // namespace weft
