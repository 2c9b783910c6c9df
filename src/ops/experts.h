#pragma once

// Mixtures of experts. A token's k copies are sorted by expert, and by token within an expert, so
// that a grouped Matmul runs all experts at once.

#include "ops/signature.h"

namespace weft::ops {

// Takes the softmax of each token's logits, and its k largest, the lower expert first in a tie.
// The k are different experts even where logits are NaN.
struct Route {
  bool normalize = false;  // Scale a token's k weights to sum to 1.
  Tensor logits;           // [tokens, experts]
  Tensor probabilities;    // fp32 [tokens, experts]
  Tensor choices;          // int32 [tokens, k]: the experts, likeliest first.
  Tensor weights;          // fp32 [tokens, k]
  Tensor places;           // int32 [tokens, k]: each copy's row in the sorted order.
  Tensor sources;          // int32 [1, tokens * k]: each sorted row's token.
  Tensor groups;           // int32 [1, experts + 1]: where each expert's rows start.
  Tensor load;             // Optional, fp32 [2, experts]: += copies, and summed probabilities.
  Signature signature();
};

// The balance loss adds balance * load[0, e] to the gradient of every token's probability e.
struct RouteBackward {
  bool normalize = false;
  float balance = 0;
  Tensor probabilities, choices, grad_weights, load;
  Tensor grad_logits;
  Signature signature();
};

// out[t] (+)= the sum over j of weights[t, j] * in[places[t, j]].
struct Combine {
  Tensor in;       // [tokens * k, width]
  Tensor places;   // Optional: without it, copies stand in their tokens' order.
  Tensor weights;  // Optional: without it, all are 1.
  Tensor out;      // [tokens, width]
  bool accumulate = false;
  Signature signature();
};

// grad_in may overwrite `in`.
struct CombineBackward {
  Tensor in;
  Tensor places;  // Optional.
  Tensor weights, grad_out;
  Tensor grad_in, grad_weights;
  Signature signature();
};

}  // namespace weft::ops
