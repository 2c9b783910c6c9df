#include "model/layers/adapters.h"

namespace weft {
namespace {

// A target, and this rank's part of it.
struct TargetShare {
  LoraTarget target;
  std::vector<ModuleShare> modules;  // One, or an expert's gate and up.
  int64_t first_expert = 0, experts = 1;

  int64_t outputs() const { return std::ssize(modules) * modules[0].outputs; }

  // Appends this rank's rows of A, which has `rank` for each expert.
  void add_a(Parameter& to, const Weight& whole, int64_t rank) const {
    to.cols = modules[0].inputs;
    to.pieces.push_back(
        {whole, first_expert * rank, modules[0].first_input, experts * rank, to.cols});
    to.rows += experts * rank;
  }

  // Calls visit(first, count) for each run of this rank's outputs, among those of all experts.
  template <class Visit>
  void for_each_run(const Visit& visit) const {
    int64_t start = first_expert * target.outputs;
    for (int64_t e = 0; e < experts; ++e) {
      for (const ModuleShare& module : modules) {
        for (const auto& [first, count] : module.output_runs) visit(start + first, count);
        start += module.all_outputs;
      }
    }
  }
};

// The modules are named as in mlp.experts.7.gate_proj.
TargetShare share_of_experts(const Builder& builder, const LinearSpec& spec) {
  const int64_t own = spec.routing.experts / builder.place.layout.ep;
  TargetShare share{.target = {.kind = LoraTarget::Kind::kExperts,
                               .inputs = spec.inputs,
                               .experts = spec.routing.experts},
                    .first_expert = builder.place.ep() * own,
                    .experts = own};
  for (const LinearSpec::Module& module :
       std::span(spec.modules).first(spec.modules.size() / own)) {
    share.modules.emplace_back(spec, module, builder.place);
    share.target.outputs += share.modules.back().all_outputs;
    share.target.expert_modules.push_back(leaf_of(module.name));
  }
  const char* joined = spec.split == LinearSpec::Split::kInputs ? ".down_proj"
                       : share.modules.size() > 1               ? ".gate_up_proj"
                                                                : ".up_proj";
  share.target.name = builder.prefix + parent_of(parent_of(spec.modules[0].name)) + joined;
  return share;
}

std::vector<TargetShare> target_shares(const Builder& builder, const LinearSpec& spec) {
  using enum LoraTarget::Kind;
  if (spec.routing.experts > 0) return {share_of_experts(builder, spec)};
  const LoraTarget::Kind kind = spec.is_router || !spec.is_usual_target ? kOnRequest : kUsual;
  std::vector<TargetShare> shares;
  shares.reserve(spec.modules.size());
  for (const LinearSpec::Module& module : spec.modules) {
    const ModuleShare share(spec, module, builder.place);
    shares.push_back(
        {{builder.prefix + module.name, kind, spec.inputs, share.all_outputs}, {share}});
  }
  return shares;
}

// B starts at zero.
Parameter b_parameter(const Lora& lora, const LinearSpec& spec, const TargetShare& share) {
  const Weight whole = lora.b_of(share.target);
  Parameter b{.rows = share.experts * share.outputs(),
              .cols = whole.cols,
              .placement = spec.placement_if(LinearSpec::Split::kOutputs),
              .is_adapter = true,
              .is_expert = spec.routing.experts > 0};
  share.for_each_run(
      [&](int64_t first, int64_t count) { b.pieces.push_back({whole, first, 0, count, b.cols}); });
  return b;
}

// They start as the stored rows' norms. For a benchmark, which has none, this is a random row's.
Parameter magnitudes_parameter(const Builder& builder, const LinearSpec& spec,
                               const TargetShare& share) {
  const Weight whole = Lora::magnitudes_of(share.target);
  Parameter magnitudes{
      .cols = share.outputs(),
      .mean = builder.config.init_stddev * std::sqrt(static_cast<float>(spec.inputs)),
      .placement = spec.placement_if(LinearSpec::Split::kOutputs),
      .is_adapter = true};
  share.for_each_run([&](int64_t first, int64_t count) {
    magnitudes.pieces.push_back({whole, 0, first, 1, count});
  });
  return magnitudes;
}

}  // namespace

Adapters::Adapters(const Builder& builder, const LinearSpec& spec)
    : all_inputs(spec.inputs),
      dropout(static_cast<float>(builder.lora.dropout)),
      stacked(builder.lora.stacked) {
  const Lora& lora = builder.lora;
  if (lora.rank == 0) return;
  // A's variance is that of PEFT's uniform start.
  Parameter stacked_a{.rows = 0,
                      .stddev = 1 / std::sqrt(3.0F * spec.inputs),
                      .placement = spec.placement_if(LinearSpec::Split::kInputs),
                      .is_adapter = true,
                      .is_expert = spec.routing.experts > 0};
  for (const TargetShare& share : target_shares(builder, spec)) {
    const LoraTarget& target = share.target;
    builder.description.lora_targets.push_back(target);
    if (lora.adapts(target)) {
      const int64_t rank = lora.size_of(target).rank;
      each.push_back(
          {outputs, share.outputs(), ranks, rank, lora.scale_of(target),
           RandomKey().with(target.name).state, builder.add(b_parameter(lora, spec, share)),
           lora.dora ? builder.add(magnitudes_parameter(builder, spec, share)) : nullptr});
      share.add_a(stacked_a, lora.a_of(target), rank);
      ranks += rank;
    }
    outputs += share.outputs();
    experts = share.experts;
    first_input = share.modules[0].first_input;
  }
  if (each.empty()) return;
  a = builder.add(std::move(stacked_a));
  if (each[0].outputs != outputs) joined_b = builder.unit.add_derived({outputs, ranks});
  if (lora.dora) gains = builder.unit.add_derived({2, outputs, true});
  const float scale = each[0].scale;
  if (each.size() > 1 && std::ranges::count(each, scale, &Adapter::scale) == std::ssize(each))
    together = {0, outputs, 0, ranks, scale};
}

}  // namespace weft
