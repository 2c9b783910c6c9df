// Supervised fine-tuning: the next tokens of replies, but not those of their prompts.

#include "train/next_token_loss.h"

namespace weft {

Objective sft_objective() {
  return {.name = "sft",
          .data = DataKind::kExamples,
          .default_rates = {.from_scratch = 6e-4, .fine_tuning = 5e-5, .lora = 2e-4},
          .make_loss = new_loss<NextTokenLoss>};
}

}  // namespace weft
