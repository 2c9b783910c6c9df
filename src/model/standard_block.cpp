#include "model/standard_block.h"

#include "model/layers/norm.h"
#include "model/tape/arithmetic.h"

namespace weft {

Layer StandardBlock::build(const Builder& builder) const {
  const Norm attention_norm(builder, attention_norm_name, norm);
  const Norm mlp_norm(builder, mlp_norm_name, norm);
  const Attention attend(builder, attention);
  const Layer feed_forward = is_sparse ? Layer(Experts(builder, experts)) : Mlp(builder, mlp);
  return [=](Var x) {  // x: [tokens, width]
    x = x + attend(attention_norm(x));
    return x + feed_forward(mlp_norm(x));
  };
}

}  // namespace weft
