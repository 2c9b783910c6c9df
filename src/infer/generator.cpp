#include "infer/generator.h"

#include <numeric>

#include "backends/dry/dry.h"
#include "core/error.h"
#include "core/units.h"

namespace weft {
namespace {

constexpr int64_t kPrefillTokens = 512;

// Returns the arena's bytes.
int64_t plan_generation(const DeviceInfo& device, const ModelConfig& config, const Lora& lora,
                        DType precision, const GeneratorSettings& settings) {
  DryBackend dry(device);
  Model model(dry, Groups::alone(), config, lora, {precision, false, Arena::kUnlimited});
  // The arena is laid out by capacity alone, so a prompt of two tokens shows what any would.
  Generator(model, settings)
      .generate(std::vector(settings.slots, Tokens(std::min<int64_t>(2, settings.capacity))), {},
                [](int64_t, int32_t) { return false; });
  const int64_t needed =
      dry.peak_bytes() - Arena::kUnlimited + model.arena.peak() + dry.workspace_bytes();
  if (needed > device.memory) {
    refuse("the model and {} × {} tokens of cache need {}, and {} has {}. Ask for fewer tokens{}.",
           settings.slots, settings.capacity, format_bytes(needed), device.name,
           format_bytes(device.memory),
           precision == DType::kF32 ? ", or use --precision bf16" : "");
  }
  return model.arena.peak();
}

}  // namespace

std::unique_ptr<Model> make_model(Backend& backend, const ModelConfig& config, const Lora& lora,
                                  DType precision, const GeneratorSettings& settings) {
  const int64_t arena_bytes = plan_generation(backend.info(), config, lora, precision, settings);
  return std::make_unique<Model>(backend, Groups::alone(), config, lora,
                                 Model::Options{precision, false, arena_bytes});
}

Generator::Generator(Model& model, const GeneratorSettings& settings)
    : model_(model),
      backend_(model.weights.backend()),
      settings_(settings),
      rope_tables_(model.decoder.rope_tables(backend_, settings.capacity)),
      cache_{settings.capacity},
      cached_(settings.slots),
      first_angle_rows_(settings.slots),
      sampled_(backend_.allocate(DType::kI32, 1, settings.slots)),
      seen_(backend_.allocate(DType::kI32, settings.slots, model.decoder.config().vocab)) {
  for (const int64_t width : model.decoder.cache_widths()) {
    cache_.tensors.push_back(backend_.allocate(model.weights.activation_type(),
                                               settings.slots * settings.capacity, width));
  }
  for (const auto& [values, dtype] : model.decoder.states())
    cache_.states.push_back(backend_.allocate(dtype, settings.slots, values));
}

Inputs Generator::upload(const Rows& tokens, const InputSource& source) const {
  return upload_inputs(tokens, {}, model_.decoder.config(), source);
}

Pass Generator::pass_over(const Rows& tokens, const Inputs& inputs) const {
  return {tokens, model_.weights, inputs, rope_tables_, &cache_};
}

void Generator::prefill(int32_t slot, const Tokens& text, int64_t length) {
  Tokens& cached = cached_[slot];
  const int64_t first_row = model_.decoder.config().first_angle_row(length);
  const bool rotates_alike = std::exchange(first_angle_rows_[slot], first_row) == first_row;
  const auto shared_end = std::ranges::mismatch(cached, text).in1;
  const bool can_go_on = rotates_alike && (shared_end == cached.end() || cache_.states.empty());
  cached.erase(can_go_on ? shared_end : cached.begin(), cached.end());
  while (cached.size() < text.size()) {
    const auto count = std::min<int32_t>(kPrefillTokens, text.size() - cached.size());
    const auto piece = std::span(text).subspan(cached.size(), count);
    const Batch batch{{piece.begin(), piece.end()}, Tokens(count, kNoTarget), {0, count}};
    Tokens positions(count);
    std::iota(positions.begin(), positions.end(), cached.size());
    const Rows tokens = model_.weights.token_rows(count, kPrefillTokens);
    Pass pass =
        pass_over(tokens, upload(tokens, {batch, Tokens(count, slot), positions, {}, length}));
    model_.decoder.forward(pass, 0, {});
    cached.insert(cached.end(), piece.begin(), piece.end());
  }
}

// Returns ops::Sample's `seen` for sequences that begin with these prompts.
Tensor Generator::mark_seen(const std::vector<Tokens>& prompts) {
  std::vector<int32_t> marks(seen_.size());
  for (int64_t slot = 0; slot < seen_.rows; ++slot) {
    for (const int32_t token : prompts[slot]) {
      // A token past the vocabulary is refused when the model reads it.
      if (token < seen_.cols) marks[slot * seen_.cols + token] = 1;
    }
  }
  backend_.upload(Tensor::borrow(marks), seen_.flat());
  return seen_;
}

// Every step has the same shape, so that a back end can replay it: a slot that has finished goes on
// computing its last token.
void Generator::generate(const std::vector<Tokens>& prompts, const ops::Sampling& sampling,
                         const std::function<bool(int64_t slot, int32_t token)>& take) {
  const auto count = static_cast<int32_t>(settings_.slots);
  Batch batch{.targets = Tokens(count, 0), .starts = {0}};
  Tokens slots;
  Tokens positions;
  for (int32_t slot = 0; slot < count; ++slot) {
    const Tokens& prompt = prompts.at(slot);
    if (prompt.empty() || std::ssize(prompt) > capacity()) {
      fail("a prompt of {} tokens was given to a cache of {}", prompt.size(), capacity());
    }
    prefill(slot, {prompt.begin(), prompt.end() - 1}, std::ssize(prompt));
    batch.starts.push_back(slot + 1);
    batch.tokens.push_back(prompt.back());
    slots.push_back(slot);
    positions.push_back(static_cast<int32_t>(prompt.size() - 1));
  }

  const Tensor seen = sampling.repetition_penalty != 1 ? mark_seen(prompts) : Tensor();
  const Decoder& decoder = model_.decoder;
  const Rows tokens = model_.weights.token_rows(count, count);
  Inputs inputs;
  const auto decode = backend_.repeatable([&] {
    Pass pass = pass_over(tokens, inputs);
    const Tensor logits = decoder.logits(pass, decoder.forward(pass, 0, {})[0]);
    tokens.run(ops::Sample{sampling, decoder.config().vocab, logits, inputs.slots, inputs.positions,
                           sampled_, seen});
  });
  Tokens sampled(count);
  for (Tokens growing = slots; !growing.empty();) {
    inputs = {};  // The new ones then take the same place in the arena, as a replay needs.
    for (const int32_t slot : slots) {
      const int64_t length = positions[slot] + 1;
      if (!std::ranges::binary_search(growing, slot)) {
        if (!cache_.states.empty()) cached_[slot].clear();  // This step spoils its state.
      } else if (decoder.config().first_angle_row(length) != first_angle_rows_[slot]) {
        prefill(slot, Tokens(cached_[slot]), length);  // LongRoPE now turns every token otherwise.
      }
    }
    inputs = upload(tokens, {batch, slots, positions});
    decode();
    backend_.download(sampled_, Tensor::borrow(sampled));
    std::erase_if(growing, [&](int32_t slot) {
      cached_[slot].push_back(batch.tokens[slot]);
      if (!take(slot, sampled[slot]) || positions[slot] + 1 == capacity()) return true;
      batch.tokens[slot] = sampled[slot];
      ++positions[slot];
      return false;
    });
  }
}

}  // namespace weft
