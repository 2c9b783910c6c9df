#include "ops/op.h"

namespace weft::ops {

Signature signature_of(Op& op) {
  return std::visit([](auto& chosen) { return chosen.signature(); }, op);
}

}  // namespace weft::ops
