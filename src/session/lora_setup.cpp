#include "session/lora_setup.h"

#include <fmt/format.h>

#include <charconv>

#include "core/error.h"
#include "core/shell.h"
#include "pretrained/lora_targets.h"

namespace weft {
namespace {

constexpr int64_t kLargestRank = 4096;

// Those of `targets` that `name` means. Refuses a name that means none.
std::vector<LoraTarget> named_targets(std::vector<LoraTarget> targets, const ModelConfig& config,
                                      const std::string& name, std::string_view option) {
  std::set<std::string> known;
  for (const LoraTarget& target : targets) {
    known.insert(target.kind == LoraTarget::Kind::kExperts
                     ? "experts"
                     : leaf_of(class_name(config, target.name)));
  }
  const std::string own = own_name(config, name);
  std::erase_if(targets, [&](const LoraTarget& target) { return !target.is_named_by(own); });
  if (targets.empty())
    refuse("{} {}: there is no such layer to adapt. The names are {}.", option, name,
           fmt::join(known, ", "));
  return targets;
}

// A tied head is the embedding, and stays so.
void add_saved_modules(const std::vector<std::string>& modules, const ModelConfig& config,
                       Lora& lora) {
  for (const std::string& module : modules) {
    std::set<std::string> weights = config.tied && module == config.names.head
                                        ? std::set{config.embedding().name}
                                        : weights_under(config, module);
    if (weights.empty()) {
      std::set<std::string> known = {config.names.head};
      for (const Weight& weight : list_weights(config, {}, false))
        known.insert(leaf_of(class_name(config, parent_of(weight.name))));
      std::erase_if(known, [](const std::string& name) { return std::isdigit(name[0]) != 0; });
      refuse("--modules-to-save {}: no module has that name. This model has {}.", module,
             fmt::join(known, ", "));
    }
    lora.saved_weights.merge(weights);
  }
  if (const std::string why = why_not_saved(config, lora); !why.empty())
    refuse("--modules-to-save {}: {}.", fmt::join(modules, ","), why);
  if (adapted_targets(config, lora).empty())
    refuse("--modules-to-save {} leaves no layer to adapt. Name other --lora-targets.",
           fmt::join(modules, ","));
}

// Alpha follows the rank, so all adapters have one scale.
void add_ranks(const std::vector<std::string>& entries, const ModelConfig& config, Lora& lora) {
  for (const std::string& entry : entries) {
    const size_t at = std::min(entry.find('='), entry.size());
    const char* end = entry.data() + entry.size();
    int64_t rank = 0;
    if (at == entry.size() || std::from_chars(entry.data() + at + 1, end, rank).ptr != end ||
        rank < 1 || rank > kLargestRank)
      refuse("--lora-ranks {}: give a name and a rank from 1 to {}, as in experts=4.", entry,
             kLargestRank);
    const double alpha = lora.alpha * static_cast<double>(rank) / static_cast<double>(lora.rank);
    for (const LoraTarget& target :
         named_targets(adapted_targets(config, lora), config, entry.substr(0, at), "--lora-ranks"))
      lora.sizes.try_emplace(target.name, Lora::Size{rank, alpha});
  }
}

Lora new_lora(const LoraOptions& wanted, const ModelConfig& config) {
  Lora lora{
      .rank = wanted.rank, .alpha = wanted.alpha.value_or(2.0 * wanted.rank), .dora = wanted.dora};
  for (const std::string& name : wanted.targets) {
    lora.targets.push_back(name == "all-linear" ? "all" : own_name(config, name));
    named_targets(lora_targets(config), config, lora.targets.back(), "--lora-targets");
  }
  if (!wanted.modules_to_save.empty()) add_saved_modules(wanted.modules_to_save, config, lora);
  add_ranks(wanted.ranks, config, lora);
  return lora;
}

}  // namespace

void add_adapter(const LoraOptions& wanted, ModelFiles& files) {
  Lora& lora = files.lora;
  const bool names_modules =
      !wanted.targets.empty() || !wanted.ranks.empty() || !wanted.modules_to_save.empty();
  if (lora.rank > 0) {
    if ((wanted.rank > 0 && wanted.rank != lora.rank) ||
        wanted.alpha.value_or(lora.alpha) != lora.alpha || (wanted.dora && !lora.dora) ||
        names_modules) {
      refuse(
          "{} is an adapter of rank {}, which training would continue as it is. Leave out the "
          "--lora options, or merge it first with weft export.",
          files.adapter_folder.string(), lora.rank);
    }
  } else if (wanted.rank > 0) {
    lora = new_lora(wanted, files.config);
    if (!files.checkpoint.empty()) {
      refuse(
          "{} is a checkpoint, which PEFT can't load as an adapter's base. Make a model of it "
          "first, with weft export.",
          files.checkpoint.string());
    }
  } else if (const std::string flags = as_flags(wanted); !flags.empty()) {
    refuse("without an adapter there is no use for{}. Add --lora RANK.", flags);
  }

  lora.dropout = wanted.dropout.value_or(lora.dropout);
  if ((lora.dora || lora.dropout > 0) && has_peft_parameters(files.config, lora)) {
    refuse(
        "{} doesn't work with adapters on routed experts or routers, here or in PEFT. Leave one of "
        "them out.",
        lora.dora ? "--dora" : "--lora-dropout");
  }
}

std::string as_flags(const LoraOptions& options) {
  const auto list = [](std::string_view option, const std::vector<std::string>& words) {
    const std::string joined = fmt::format("{}", fmt::join(words, ","));
    return words.empty() ? "" : fmt::format(" {} {}", option, shell_word(joined));
  };
  std::string text = options.rank > 0 ? fmt::format(" --lora {}", options.rank) : "";
  if (options.alpha) text += fmt::format(" --lora-alpha {}", *options.alpha);
  text += list("--lora-targets", options.targets) + list("--lora-ranks", options.ranks);
  if (options.dropout) text += fmt::format(" --lora-dropout {}", *options.dropout);
  if (options.dora) text += " --dora";
  return text + list("--modules-to-save", options.modules_to_save);
}

}  // namespace weft
