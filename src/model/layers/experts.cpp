#include "model/layers/experts.h"

#include <fmt/core.h>

#include "model/layers/dispatch.h"
#include "model/tape/arithmetic.h"
#include "model/tape/recompute.h"
#include "model/tape/tensor_parallel.h"

namespace weft {
namespace {

std::vector<std::string> own_prefixes(const ExpertsSpec& spec, const MeshCoordinate& place) {
  const int64_t count = spec.router.routing.experts / place.layout.ep;
  std::vector<std::string> prefixes(count);
  for (int64_t i = 0; i < count; ++i)
    prefixes[i] = fmt::format("{}.{}.", spec.prefix, place.ep() * count + i);
  return prefixes;
}

Mlp own_experts(Builder builder, const ExpertsSpec& spec) {
  const bool is_folded = builder.place.layout.folds_experts();
  builder.place = builder.place.among_experts();
  std::deque<Parameter>& parameters = builder.unit.parameters;
  const size_t first = parameters.size();
  Mlp experts(builder, spec.expert, own_prefixes(spec, builder.place), spec.router.routing);
  // Whole experts are still a tensor-parallel rank's own, with their own gradients.
  for (size_t i = first; is_folded && i < parameters.size(); ++i)
    parameters[i].placement = Placement::kSplit;
  return experts;
}

}  // namespace

Experts::Experts(const Builder& builder, const ExpertsSpec& spec)
    : router_(builder, spec.router), experts_(own_experts(builder, spec)) {
  if (spec.shared) shared_.emplace(builder, *spec.shared);
  if (const int64_t latent = spec.expert.width, width = builder.config.width; latent > 0) {
    to_latent_.emplace(builder, spec.to_latent, width, latent, LinearSpec::Split::kNone);
    from_latent_.emplace(builder, spec.from_latent, latent, width, LinearSpec::Split::kNone);
  }
  if (spec.shared_gate.empty()) return;
  shared_gate_.emplace(builder, LinearSpec{.modules = {{spec.shared_gate, {1}}},
                                           .inputs = builder.config.width,
                                           .is_router = true,
                                           .fp32_output = true});
}

Var Experts::routed(const Var& x, const Var& scored) const {
  const Routes routes = router_(scored);
  Var y = through_experts(to_latent_ ? (*to_latent_)(x) : x, routes, experts_);
  return from_latent_ ? (*from_latent_)(y) : y;
}

Var Experts::partial(const Var& x) const {
  const TapeScope scope(x.pass(), "mixture");
  if (!shared_) return routed(x, x);
  std::optional<Var> gate;
  if (shared_gate_) gate = activated(ops::Nonlinearity::kSigmoid, (*shared_gate_)(x));
  const Var shared = shared_->partial(x);
  return gate ? combine(shared, *gate, {}, routed(x, x)) : shared + routed(x, x);
}

Var Experts::operator()(const Var& x) const {
  return checkpointed(Recompute::kSelective, x, [this](const Var& own) {
    return sum_over_ranks(partial(gather_tokens(own)));
  });
}

Var Experts::operator()(const Var& x, const Var& scored) const {
  const TapeScope scope(x.pass(), "mixture");
  const Var all = gather_tokens(x);
  return sum_over_ranks(routed(all, gather_tokens(scored)));
}

}  // namespace weft
