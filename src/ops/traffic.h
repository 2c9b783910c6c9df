#pragma once

#include "ops/op.h"

namespace weft::ops {

// The bytes that an operation moves. A look-up touches only some rows of its table, which its
// signature counts whole.
inline int64_t traffic_of(const Op& op, const Signature& signature) {
  if (const auto* gather = std::get_if<GatherRows>(&op)) {
    return (gather->accumulate ? 3 : 2) * gather->out.bytes();
  }
  if (const auto* scatter = std::get_if<ScatterRows>(&op)) {
    return scatter->in.bytes() + 2 * 4 * scatter->in.size();
  }
  return signature.bytes();
}

}  // namespace weft::ops
