#include "model/tape/tensor_parallel.h"

namespace weft {
namespace {

// Where tp doesn't divide the tokens, the last ranks' parts end in rows that layers never see.
Tensor all_gather_rows(const Pass& pass, const Tensor& own) {
  const Groups& groups = pass.groups();
  if (!groups.place.splits_tokens()) return own;
  const Tensor whole =
      stream_rows(pass.tokens, groups.place).times(groups.tp->size()).matrix(own.cols);
  groups.tp->run(comm::AllGather{own, whole});
  return whole.slice_rows(0, pass.tokens.count);
}

Tensor reduce_rows(const Pass& pass, const Tensor& partial) {
  const Groups& groups = pass.groups();
  if (!groups.place.splits_tokens()) {
    groups.tp->run(comm::AllReduce{partial});
    return partial;
  }
  Tensor own = stream_rows(pass.tokens, groups.place).matrix(partial.cols);
  const Tensor whole =
      Tensor::over(partial.memory, own.dtype, own.rows * groups.tp->size(), own.cols);
  if (const int64_t unseen = whole.rows - partial.rows; unseen > 0)
    pass.tokens.run(ops::Fill{whole.slice_rows(partial.rows, unseen)});
  groups.tp->run(comm::ReduceScatter{whole, own});
  return own;
}

}  // namespace

Var gather_tokens(const Var& x) {
  Pass& pass = x.pass();
  if (pass.groups().tp->size() == 1) return x;
  Var whole(pass, pass.tokens, all_gather_rows(pass, x.value()));
  if (x.recipe())
    whole.set_recipe([&pass, own = x.recipe()] { return all_gather_rows(pass, own()); });
  whole.on_backward(Saves::kValues, [&pass, to_x = x.gradient()](const Gradient& grad) {
    to_x->add({reduce_rows(pass, grad.to_overwrite(pass.tokens))});
  });
  return whole;
}

Var sum_over_ranks(const Var& partial) {
  Pass& pass = partial.pass();
  const MeshCoordinate& place = pass.groups().place;
  if (place.layout.tp == 1) return partial;
  Var sum(pass, stream_rows(pass.tokens, place),
          pass.tape.needs_result(Saves::kNothing) ? reduce_rows(pass, partial.value()) : Tensor());
  // Sums over one rank's tokens would be of no use to a bias.
  sum.gradient()->wants_column_sums =
      partial.gradient()->wants_column_sums && !place.splits_tokens();
  sum.on_backward(Saves::kNothing, [&pass, to_partial = partial.gradient()](Gradient grad) {
    grad.values = all_gather_rows(pass, grad.values);
    to_partial->add(std::move(grad));
  });
  return sum;
}

}  // namespace weft
