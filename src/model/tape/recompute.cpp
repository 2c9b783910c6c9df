#include "model/tape/recompute.h"

#include "model/tape/offloading.h"

namespace weft {

Var checkpointed(Recompute level, const Var& x, const Layer& layer) {
  Pass& pass = x.pass();
  if (pass.recompute != level || !pass.tape.records()) return layer(x);

  Tape first;
  Var y = pass.on_tape(first, [&] { return layer(x); });
  y.on_backward(Saves::kValues,
                [&pass, layer, rows = x.rows(),
                 input = pass.pinned != nullptr ? offloaded(x) : x.saved_by_recipe(),
                 to_x = x.gradient(), replay = Tape::replay_of(first)](Gradient grad) mutable {
                  const Slot to_y = pass.on_tape(replay, [&] {
                    const Scope scope(*rows.backend, kRecomputeScope);
                    return layer(Var(pass, rows, input(), to_x)).gradient();
                  });
                  to_y->add(std::move(grad));
                  replay.backward();
                });
  return y;
}

Var in_tiles(const Var& x, const Layer& layer) {
  Pass& pass = x.pass();
  const Rows& rows = x.rows();
  // Gives `visit` each tile of `whole`, and its place. Even no rows are a tile, so that every batch
  // takes the same memory.
  const auto for_each_tile = [&pass, rows](const Tensor& whole, const auto& visit) {
    for (int64_t start = 0; start == 0 || start < rows.count; start += pass.mlp_tile) {
      const Rows part = rows.tile(start, pass.mlp_tile);
      visit(Var(pass, part, whole.slice_rows(start, part.count)),
            [&](const Tensor& other) { return other.slice_rows(start, part.count); });
    }
  };

  Var y = x.with(pass.tape.needs_result(Saves::kValues) ? rows.matrix(x.cols()) : Tensor());
  if (y.value()) {
    for_each_tile(x.value(), [&](const Var& tile, const auto& part_of) {
      Tape none;
      const Var result = pass.on_tape(none, [&] { return layer(tile); });
      tile.rows().run(ops::Copy{result.value(), part_of(y.value())});
    });
  }
  y.on_backward(Saves::kValues, [=, &pass, input = x.saved_by_recipe(),
                                 to_x = x.gradient()](const Gradient& grad) {
    Tensor result = grad.may_overwrite() ? grad.values : rows.matrix(grad.values.cols);
    for_each_tile(input(), [&](const Var& tile, const auto& part_of) {
      Tape replay = Tape::replay_of_one_function();
      const Slot to_y = pass.on_tape(replay, [&] {
        const Scope scope(*rows.backend, kRecomputeScope);
        return layer(tile).gradient();
      });
      to_y->add({.values = part_of(grad.values), .is_shared = true});
      replay.backward();
      tile.rows().run(ops::Copy{tile.gradient()->take().values, part_of(result)});
    });
    to_x->add({std::move(result)});
  });
  return y;
}

}  // namespace weft
