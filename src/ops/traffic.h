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
  if (const auto* cast = std::get_if<Quantize>(&op); cast != nullptr && !cast->is_plain()) {
    return signature.bytes() - (cast->keeps_in ? 1 : 2) * cast->in.bytes();  // It isn't read back.
  }
  return signature.bytes();
}

}  // namespace weft::ops
