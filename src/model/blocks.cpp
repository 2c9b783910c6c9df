#include "model/blocks.h"

namespace weft {

Layer SandwichBlock::build(const Builder& builder) const {
  const Norm before_attention(builder, norm_names[0], norm);
  const Layer attend = attention.build(builder);
  const Norm after_attention(builder, norm_names[1], norm);
  const Norm before_mlp(builder, norm_names[2], norm);
  const Mlp feed_forward(builder, mlp);
  const Norm after_mlp(builder, norm_names[3], norm);
  return [=](Var x) {  // x: [tokens, width]
    x = x + after_attention(attend(before_attention(x)));
    return x + after_mlp(feed_forward(before_mlp(x)));
  };
}

}  // namespace weft
