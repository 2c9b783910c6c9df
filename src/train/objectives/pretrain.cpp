// Pretraining: every next token of a stream of text.

#include "train/next_token_loss.h"

namespace weft {

Objective pretrain_objective() {
  return {.name = "pretrain",
          .data = DataKind::kStream,
          .default_rates = {.from_scratch = 6e-4, .fine_tuning = 5e-5, .lora = 2e-4},
          .make_loss = new_loss<NextTokenLoss>};
}

}  // namespace weft
