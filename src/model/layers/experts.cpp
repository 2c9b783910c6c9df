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

}  // namespace

Experts::Experts(const Builder& builder, const ExpertsSpec& spec)
    : router_(builder, spec.router),
      experts_(builder, spec.expert, own_prefixes(spec, builder.place), spec.router.routing) {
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
  const int64_t k = routes.places.cols;
  const Dispatch dispatch(*x.pass().groups().ep, x.rows().times(k), k, routes.groups);
  Var rows = copies_by_expert(to_latent_ ? (*to_latent_)(x) : x, routes);  // [tokens * k, width]
  rows = dispatch.to_experts(rows);
  x.pass().routed_tokens = routes.sources;
  rows = experts_.partial(rows, dispatch.groups());
  x.pass().routed_tokens = {};
  rows = dispatch.from_experts(rows);
  Var y = combine(rows, routes.weights, routes.places);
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
