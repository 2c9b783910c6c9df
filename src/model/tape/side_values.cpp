#include "model/tape/side_values.h"

namespace weft {

// The takers add to a slot of the pass's, which outlasts the first run of a recomputed block.
void give(const SideValue& side, const Var& x) {
  Pass& pass = x.pass();
  if (!pass.tape.is_replay()) pass.sides[side.name] = {x.value(), x.with(x.value()).gradient()};
  pass.tape.record(Saves::kValues, [&pass, name = side.name, to_x = x.gradient()] {
    to_x->add(pass.sides.extract(name).mapped().gradient->take());
  });
}

Var take(Pass& pass, const SideValue& side) {
  const auto& [value, gradient] = pass.sides.at(side.name);
  return {pass, rows_of(side, pass.tokens, pass.groups().place), value, gradient};
}

Rows rows_of(const SideValue& side, const Rows& tokens, const MeshCoordinate& place) {
  return side.is_split ? tokens : stream_rows(tokens, place);
}

}  // namespace weft
