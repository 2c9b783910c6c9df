#include "model/tape/recompute.h"

namespace weft {

Var checkpointed(Recompute level, const Var& x, const Layer& layer) {
  Pass& pass = x.pass();
  if (pass.recompute != level || !pass.tape.records()) return layer(x);

  Tape first;
  Var y = pass.on_tape(first, [&] { return layer(x); });
  y.on_backward(Saves::kValues,
                [&pass, layer, rows = x.rows(), input = x.saved_by_recipe(), to_x = x.gradient(),
                 replay = Tape::replay_of(first)](Gradient grad) mutable {
                  const Slot to_y = pass.on_tape(replay, [&] {
                    const Scope scope(*rows.backend, kRecomputeScope);
                    return layer(Var(pass, rows, input(), to_x)).gradient();
                  });
                  to_y->add(std::move(grad));
                  replay.backward();
                });
  return y;
}

}  // namespace weft
