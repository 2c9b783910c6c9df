#include "parallel/groups.h"

namespace weft {

Groups::Groups(Communicator& all, const Layout& layout) : place{layout, all.rank()}, world(all) {
  // The group of `count` ranks, `stride` apart, in which this rank is number `index`.
  const auto along = [&](int index, int count, int stride) -> std::unique_ptr<Communicator> {
    if (count == 1) return std::make_unique<SilentCommunicator>();
    std::vector<int> members(count);
    for (int i = 0; i < count; ++i) members[i] = place.rank + (i - index) * stride;
    return world.split(members);
  };
  const int stage = layout.stage_ranks();
  tp = along(place.tp(), layout.tp, 1);
  dp = along(place.dp(), layout.dp, layout.tp * layout.cp);
  cp = along(place.cp(), layout.cp, layout.tp);
  replicas = dp;
  if (layout.cp > 1) replicas = along(place.replica(), layout.replicas(), layout.tp);
  pp = along(place.pp(), layout.pp, stage);
  const MeshCoordinate experts = place.among_experts();
  ep = along(place.ep(), layout.ep, experts.layout.tp);
  expert_dp = along(experts.replica() / layout.ep, experts.layout.replicas() / layout.ep,
                    experts.layout.tp * layout.ep);
  const bool in_the_middle = place.pp() != 0 && place.pp() != layout.pp - 1;
  ends = in_the_middle
             ? world.split({place.rank})
             : along(place.pp() == 0 ? 0 : 1, std::min(layout.pp, 2), stage * (layout.pp - 1));
}

const Groups& Groups::alone() {
  static SilentCommunicator world;
  static const Groups kGroups(world, {});
  return kGroups;
}

}  // namespace weft
