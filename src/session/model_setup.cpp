#include "session/model_setup.h"

#include "backends/devices.h"
#include "cluster/probe.h"
#include "comm/rendezvous.h"
#include "core/error.h"
#include "data/row_length.h"
#include "model/layout_check.h"
#include "train/agreement.h"
#include "train/start_weights.h"

namespace weft::cli {
namespace {

void require_targets_exist(const ModelConfig& config, const Lora& lora) {
  for (const std::string& target : lora.targets) {
    if (!list_weights(config, {lora.rank, lora.alpha, false, {target}}, true).empty()) continue;
    refuse(
        "--lora-targets {}: no linear layer of attention or an MLP has that name. This model has "
        "names such as {} and {}.",
        target, config.names.qkv[0], config.names.mlp.down);
  }
}

}  // namespace

void declare_model(Options& options, std::string& model, std::string& base) {
  options
      .add("--model", model,
           "A Hugging Face folder or hub name, a PEFT adapter, a checkpoint, or an llm.c .bin")
      .required();
  options.add("--base", base, "Another place for an adapter's base model");
}

void ModelOptions::declare(Options& options) {
  declare_model(options, model, base);
  options.add("--tokenizer", tokenizer, "A folder or hub name to take the tokenizer from instead");
  options.flag("--from-scratch", from_scratch, "Start from random weights");
  options
      .add("--seed", seed,
           "For random weights and shuffling (default 0), and sampling (default: a new one)")
      .within(0, 0x1p63);
}

ModelFiles ModelOptions::open() const {
  ModelFiles files =
      ModelFiles::open(model, from_scratch ? Need::kTokenizer : Need::kWeights, base);
  if (!tokenizer.empty()) files.take_tokenizer(resolve_model(tokenizer, Need::kTokenizer));
  files.add_tokens(new_tokens);
  if (!tokenizer.empty() && from_scratch) files.adopt_tokenizers_tokens();
  return files;
}

void ModelOptions::load_weights(const ModelFiles& files, ParameterStore& store) const {
  set_start_weights(store, from_scratch ? RegionSource() : files.read_weights(), seed.value_or(0));
  store.publish();
}

void require_stored_base(bool from_scratch, int64_t adapter_rank) {
  if (from_scratch && adapter_rank > 0)
    refuse(
        "an adapter needs a stored base model, and --from-scratch has none. Leave one of them "
        "out.");
}

void declare_precision(Options& options, std::optional<DType>& precision) {
  options.choice<std::optional<DType>>(
      "--precision", precision,
      {{"auto", std::nullopt},
       {"fp32", DType::kF32},
       {"bf16", DType::kBF16},
       {"fp8", DType::kE4M3}},
      "Of the products; auto is the device's faster of fp32 and bf16");
}

void DeviceOptions::declare(Options& options) {
  options.add("--device", device, "auto, cpu, cuda or sycl, with an optional :N");
  declare_precision(options, precision);
  trace.declare(options);
}

std::unique_ptr<Backend> DeviceOptions::open(const Rendezvous* rendezvous) const {
  if (rendezvous == nullptr) return trace.wrap(open_device(device), 0, 1);
  return trace.wrap(open_device(device, rendezvous->local_rank()), rendezvous->rank(),
                    rendezvous->size());
}

DType DeviceOptions::dtype(const Backend& backend) const {
  const DeviceInfo& info = backend.info();
  if (precision == DType::kE4M3 && !info.has_fp8) {
    refuse("--precision fp8: {} ({}) has no fp8 products. Use bf16, or a GPU of sm_89 or later.",
           info.name, info.description);
  }
  return precision.value_or(info.fastest);
}

void StepOptions::declare(Options& options, bool training) {
  options.add("--batch", wishes.batch, "Rows in a micro-batch (default: by the job, or else 4)")
      .within(1);
  declare_rows(options);
  options.add("--accum", wishes.accum, "Micro-batches in a step (default: by the job, or else 1)")
      .within(1, kMostMicroBatches);
  options.add("--layout", layout,
              "Such as dp=2,tp=2,pp=2; also ep, zero, vpp, sp and even; or auto");
  if (!training) return;
  options.choice<std::optional<Recompute>>(
      "--recompute", wishes.recompute,
      {{"auto", std::nullopt},
       {"none", Recompute::kNone},
       {"selective", Recompute::kSelective},
       {"full", Recompute::kFull}},
      "Gradient checkpointing; in training, auto is the least that fits");
  declare_learning(options);
}

void StepOptions::declare_rows(Options& options) {
  options.add("--seq", seq, "The most tokens in a row (default: by the data, or else 1024)")
      .within(1);
}

void StepOptions::declare_learning(Options& options) {
  options.add("--lora", lora_rank, "Train adapters of this rank, and freeze the model")
      .within(0, 4096);
  options.add("--lora-alpha", lora_alpha, "The adapters' scale is alpha / rank (default: 2 × rank)")
      .within(1e-6);
  options.add("--lora-targets", lora_targets, "Such as q_proj,v_proj (default: all linear layers)")
      .comma_separated();
  options.choice<BalanceScope>(
      "--balance", balance,
      {{"step", BalanceScope::kStep}, {"micro-batch", BalanceScope::kMicroBatch}},
      "The tokens over which experts are balanced");
}

TrainerSettings StepOptions::settings(ModelFiles& files, DType dtype) const {
  const ModelConfig& config = files.config;
  if (files.lora.rank > 0) {
    if ((lora_rank > 0 && lora_rank != files.lora.rank) ||
        lora_alpha.value_or(files.lora.alpha) != files.lora.alpha || !lora_targets.empty()) {
      refuse(
          "{} is an adapter of rank {}, which training would continue as it is. Leave out the "
          "--lora "
          "options, or merge it first with weft export.",
          files.adapter_folder.string(), files.lora.rank);
    }
  } else if (lora_rank > 0) {
    files.lora = {lora_rank, lora_alpha.value_or(2.0 * lora_rank), false, lora_targets};
    const auto is_all = [](const std::string& name) {
      return name == "all" || name == "all-linear";
    };
    const bool takes_all = std::erase_if(files.lora.targets, is_all) > 0;
    require_targets_exist(config, files.lora);
    if (takes_all) files.lora.targets.clear();
    if (!files.checkpoint.empty()) {
      refuse(
          "{} is a checkpoint, which PEFT can't load as an adapter's base. Make a model of it "
          "first, with weft export.",
          files.checkpoint.string());
    }
  } else if (lora_alpha || !lora_targets.empty()) {
    refuse("--lora-alpha and --lora-targets need --lora RANK.");
  }
  const int64_t tokens = seq.value_or(std::min(kUsualRowLength, config.max_positions));
  if (config.learned_positions() && tokens > config.max_positions) {
    refuse("--seq {}: this model has positions for {} tokens. Ask for no more.", tokens,
           config.max_positions);
  }
  return {.model = config,
          .lora = files.lora,
          .dtype = dtype,
          .batch = wishes.batch.value_or(kUsualBatch),
          .row_tokens = tokens,
          .accum = accum(),
          .recompute = wishes.recompute.value_or(Recompute::kNone),
          .balance = balance};
}

void fit_data_to(const ModelFiles& files, const StepOptions& step, DataOptions& data) {
  data.seq = step.seq;
  data.max_positions = files.config.positions();
  data.vocab_size = files.config.vocab;
  data.model_folder = files.tokenizer_folder;
  if (!files.config.end_tokens.empty()) data.end_token = files.config.end_tokens.front();
}

Job::Job(const DeviceOptions& device, Rendezvous* rendezvous)
    : backend_(device.open(rendezvous)),
      world_(rendezvous != nullptr ? rendezvous->connect(*backend_)
                                   : std::make_unique<SilentCommunicator>()),
      local_rank_(rendezvous != nullptr ? rendezvous->local_rank() : 0) {}

Job::Job(const DeviceOptions& device, const StepOptions& step, const ModelConfig& config,
         Rendezvous* rendezvous)
    : Job(device, rendezvous) {
  arrange(step, config);
}

Machine Job::probe(DType dtype) { return probe_machine({*backend_, *world_, local_rank_, dtype}); }

void Job::arrange(const StepOptions& step, const ModelConfig& config) {
  const Layout layout = Layout::parse(step.layout, world_->size());
  require_agreement(*world_, {{"--layout", layout.text()},
                              {"--batch, --accum or --seq",
                               fmt::format("{} {} {}", step.wishes.batch.value_or(0),
                                           step.wishes.accum.value_or(0), step.seq.value_or(0))}});
  check_layout(config, layout, step.accum(), world_->size());
  arrange(layout);
}

}  // namespace weft::cli
