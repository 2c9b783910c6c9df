#pragma once

#include "ops/op.h"

namespace weft::ops {

// A kernel for the whole of an operation leaves the room for its parts' results untouched.
inline int64_t bytes_without_room(Signature signature) {
  std::erase_if(signature.arguments, [](const Argument& a) { return a.access == kPrivate; });
  return signature.bytes();
}

// The bytes that an operation moves. A look-up touches only some rows of its table, which its
// signature counts whole.
inline int64_t traffic_of(const Op& op, const Signature& signature) {
  if (const auto* gather = std::get_if<GatherRows>(&op)) {
    return (gather->accumulate ? 3 : 2) * gather->out.bytes();
  }
  if (const auto* scatter = std::get_if<ScatterRows>(&op)) {
    return scatter->in.bytes() + 2 * 4 * scatter->in.size();
  }
  if (const auto* units = std::get_if<TargetUnits>(&op))
    return signature.bytes() - units->gradient.bytes();
  if (std::holds_alternative<FusedMatmul>(op) || std::holds_alternative<Fp8Activation>(op) ||
      std::holds_alternative<Fp8ActivationBackward>(op))
    return bytes_without_room(signature);
  return signature.bytes();
}

}  // namespace weft::ops
