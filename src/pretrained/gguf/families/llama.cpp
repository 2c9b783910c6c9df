// GPT-2, Llama, and the families that differ from Llama in little.

#include "model/families/ministral3.h"
#include "pretrained/gguf/families.h"
#include "pretrained/gguf/layers.h"

namespace weft {

GgufModel as_gpt2(const ModelFiles& files) {
  GgufModel model = of_standard_blocks(
      files, {.name = "gpt2", .activation = ops::Nonlinearity::kGeluTanh, .has_biases = true});
  const ModelNames& names = files.config.names;
  model.add("position_embd.weight",
            model.weight(names.body + names.positions + ".weight").in_fp32());
  return model;
}

GgufModel as_llama(const ModelFiles& files) {
  return of_standard_blocks(files, {.name = "llama",
                                    .has_biases = true,
                                    .rotates_neighbours = true,
                                    .rope_tables = GgufArchitecture::RopeTables::kDivisors});
}

GgufModel as_mistral3(const ModelFiles& files) {
  GgufModel model(files, {.name = "mistral3",
                          .rotates_neighbours = true,
                          .rope_tables = GgufArchitecture::RopeTables::kDivisors});
  for (const GgufLayer& layer : model.layers()) {
    add_block<GrowingAttention>(layer, add_attention);
    const RopeConfig& rope = layer.as<PreNormBlock<GrowingAttention>>().attention.query_rope;
    model.set("attention.temperature_scale", rope.growth);
    model.set_count("rope.scaling.original_context_length", rope.trained_positions);
  }
  return model;
}

GgufModel as_phi3(const ModelFiles& files) {
  return of_standard_blocks(files, {.name = "phi3",
                                    .heads_fill_width = true,
                                    .rope_tables = GgufArchitecture::RopeTables::kLongRope,
                                    .joins_gate_and_up = true});
}

GgufModel as_smollm3(const ModelFiles& files) {
  GgufModel model = of_standard_blocks(files, {.name = "smollm3", .rotates_neighbours = true});
  for (const GgufLayer& layer : model.layers()) {
    model.require(layer.as<StandardBlock>().attention.rope.has_value() == (layer.index % 4 != 3),
                  "no_rope_layers but every fourth");
  }
  return model;
}

}  // namespace weft
