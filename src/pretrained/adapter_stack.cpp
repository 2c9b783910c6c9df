#include "pretrained/adapter_stack.h"

#include <cstring>

#include "core/error.h"
#include "pretrained/checkpoint_files.h"
#include "pretrained/lora_targets.h"
#include "pretrained/peft.h"

namespace weft {
namespace {

// What an adapter has that can't differ among the tokens of a batch, if anything.
const char* beyond_factors(const ModelFiles& adapter, const ModelFiles& base) {
  const Lora& lora = adapter.lora;
  if (lora.dora) return "DoRA's magnitudes";
  if (!lora.saved_weights.empty()) return "whole modules (modules_to_save)";
  const bool has_rows = !lora.embedding_tokens.empty() || !lora.head_tokens.empty();
  return has_rows || adapter.config.vocab != base.config.vocab ? "tokens of its own" : nullptr;
}

// One adapter's factors for one target, and where its ranks begin in the stack.
struct Member {
  std::string folder;
  std::shared_ptr<const RegionSource> weights;
  Weight a, b;
  float scale;
  int64_t first_rank;
};

Tensor host_zeros(const Weight& weight) {
  Tensor zeros = Tensor::on_host(DType::kF32, weight.rows, weight.cols);
  std::memset(zeros.data(), 0, zeros.bytes());
  return zeros;
}

Tensor stacked_a(const Weight& whole, int64_t experts, const std::vector<Member>& members) {
  Tensor stack = host_zeros(whole);
  for (const Member& member : members) {
    const Tensor own = member.weights->read(member.a.whole(), DType::kF32);
    const int64_t rank = own.rows / experts;
    for (int64_t e = 0; e < experts; ++e) {
      convert_on_host(own.slice_rows(e * rank, rank),
                      stack.slice_rows(e * (whole.rows / experts) + member.first_rank, rank));
    }
  }
  return stack;
}

Tensor stacked_b(const Weight& whole, const std::vector<Member>& members) {
  Tensor stack = host_zeros(whole);
  for (const Member& member : members) {
    const Tensor own = member.weights->read(member.b.whole(), DType::kF32);
    // The other adapters' tokens multiply it by zeros, which a NaN would outlast.
    const auto is_finite = [](float value) { return std::isfinite(value); };
    if (!std::all_of(own.data<float>(), own.data<float>() + own.size(), is_finite))
      refuse("{}: `{}` is not finite. Leave this adapter out.", member.folder, member.b.name);
    for (int64_t r = 0; r < own.rows; ++r) {
      for (int64_t c = 0; c < own.cols; ++c)
        stack.row<float>(r)[member.first_rank + c] = member.scale * own.row<float>(r)[c];
    }
  }
  return stack;
}

}  // namespace

std::vector<ModelFiles> open_adapters(const std::vector<std::string>& folders,
                                      const ModelFiles& base) {
  if (!folders.empty() && (base.lora.rank > 0 || !base.checkpoint.empty())) {
    refuse("with --adapter, --model must be a whole model, and not {}. Give the adapters' base.",
           base.lora.rank > 0 ? "an adapter" : "a checkpoint");
  }
  std::vector<ModelFiles> adapters;
  for (const std::string& folder : folders) {
    const Path path = resolve_model(folder, Need::kWeights);
    if (!std::filesystem::exists(path / kAdapterConfigFile) &&
        !std::filesystem::exists(path / kManifestFile))
      refuse("--adapter: {} has no {}, so it is no adapter.", folder, kAdapterConfigFile);
    const ModelFiles& adapter =
        adapters.emplace_back(ModelFiles::open(folder, Need::kWeights, base.name));
    if (const char* what = beyond_factors(adapter, base)) {
      refuse(
          "{} has {}, so it can't share a batch with other adapters or with its base. Give it as "
          "--model instead.",
          folder, what);
    }
    if (adapter.known_base) adapter.known_checksum = base.base_checksum();
  }
  return adapters;
}

Lora stacked_lora(std::span<const ModelFiles> adapters) {
  std::set<std::string> targets;
  int64_t rank = 0;
  for (const ModelFiles& adapter : adapters) {
    for (const LoraTarget& target : adapted_targets(adapter.config, adapter.lora)) {
      targets.insert(target.name);
      rank = std::max(rank, adapter.lora.size_of(target).rank);
    }
  }
  const int64_t all = std::ssize(adapters) * round_up(rank, 8);  // As the fast matmuls need it.
  return {.rank = all,
          .alpha = static_cast<double>(all),
          .targets = {targets.begin(), targets.end()},
          .stacked = std::ssize(adapters)};
}

RegionSource stacked_weights(std::span<const ModelFiles> adapters, const Lora& stacked) {
  std::vector<std::shared_ptr<const RegionSource>> sources;
  for (const ModelFiles& adapter : adapters)
    sources.push_back(std::make_shared<const RegionSource>(adapter.read_weights()));
  RegionSource result;
  for (const LoraTarget& target : adapted_targets(adapters[0].config, stacked)) {
    std::vector<Member> members;
    for (int64_t i = 0; i < stacked.stacked; ++i) {
      const Lora& lora = adapters[i].lora;
      if (!lora.adapts(target)) continue;
      members.push_back({adapters[i].adapter_folder, sources[i], lora.a_of(target),
                         lora.b_of(target), lora.scale_of(target),
                         i * stacked.rank / stacked.stacked});
    }
    const Weight a = stacked.a_of(target), b = stacked.b_of(target);
    result.add(a.whole(), [=, experts = target.experts] { return stacked_a(a, experts, members); });
    result.add(b.whole(), [=] { return stacked_b(b, members); });
  }
  return result;
}

}  // namespace weft
