// An adapter as llama.cpp has it: the tensor NAME of the model gets NAME.lora_a and NAME.lora_b.

#include "pretrained/gguf/writer.h"
#include "pretrained/merging.h"

namespace weft {
namespace {

GgufValues factor_at(const Region& region) {
  return {{region.rows, region.cols}, false, {[region](const RegionSource& from) {
            return from.read(region, DType::kF32);
          }}};
}

// llama.cpp multiplies by some tensors without looking for an adapter, and aborts on GLM-4's.
bool takes_adapter(const std::string& architecture, const std::string& tensor) {
  const auto is = [&](const char* part) { return tensor.find(part) != std::string::npos; };
  if (architecture == "deepseek2") return !is(".attn_") || is(".attn_output.");
  if (architecture.starts_with("glm4")) return !is(".attn_output.") && !is(".ffn_down");
  return !is("per_layer_model_proj.") && !is(".ffn_latent_");
}

}  // namespace

void write_gguf_adapter(const Path& file, const ModelFiles& files, const RegionSource& weights,
                        GgufType type) {
  const Lora& lora = files.lora;
  const auto require = [&](bool holds, std::string_view what) {
    if (!holds) refuse("llama.cpp's adapters can't have {}. Leave --no-merge out.", what);
  };
  require(!lora.dora, "DoRA's magnitudes");
  require(lora.saved_weights.empty(), "modules_to_save");
  require(lora.embedding_tokens.empty() && lora.head_tokens.empty(), "trained tokens' rows");

  const GgufModel model = as_llama_cpp_has_it(files);
  const std::map<std::string, AdapterPlace> places = places_by_weight(files.config, lora);
  std::vector<GgufTensor> tensors;
  const auto add = [&](const std::string& name, std::vector<int64_t> shape,
                       const std::vector<GgufValues>& parts) {
    GgufTensor& tensor = tensors.emplace_back(GgufTensor{name, type, std::move(shape)});
    for (const GgufValues& part : parts)
      tensor.parts.emplace_back([read = part.parts[0], &weights] { return read(weights); });
  };
  for (const auto& [name, values] : model.tensors()) {
    if (values.origins.empty() || !places.contains(values.origins[0].weight.name)) continue;
    // An expert's gate and up may be joined. They share their A.
    const size_t joined = values.origins.size() / (values.shape.size() == 3 ? values.shape[0] : 1);
    std::vector<GgufValues> all_a, all_b;
    for (const auto& [weight, outputs, inputs, is_selection] : values.origins) {
      require(is_selection && takes_adapter(model.architecture.name, name),
              fmt::format("one on `{}`", weight.name));
      const AdapterPlace& place = places.at(weight.name);
      const GgufValues a = factor_at(place.a(lora));
      const GgufValues b =
          factor_at(place.b(lora, weight.rows))
              .mapped(std::bind_front(std::multiplies(), lora.scale_of(*place.target)));
      if (all_b.size() % joined == 0) all_a.push_back(inputs.empty() ? a : a.inputs(inputs));
      all_b.push_back(outputs.empty() ? b : b.outputs(outputs));
    }
    std::vector<int64_t> a_shape = values.shape, b_shape = values.shape;
    a_shape.end()[-2] = b_shape.back() = all_a[0].shape[0];
    add(name + ".lora_a", a_shape, all_a);
    add(name + ".lora_b", b_shape, all_b);
  }
  // Each B has its own scale in it, and an alpha of 0 adds no other.
  write_gguf(file,
             {{"general.architecture", model.architecture.name},
              {"general.type", std::string("adapter")},
              {"adapter.type", std::string("lora")},
              {"adapter.lora.alpha", 0.0F}},
             tensors);
}

}  // namespace weft
