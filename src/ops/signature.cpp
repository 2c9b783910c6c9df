#include "ops/signature.h"

#include <algorithm>

#include "core/error.h"

namespace weft::ops {

Argument& Signature::named(std::string_view argument) {
  return *std::ranges::find(arguments, argument, &Argument::name);
}

void Signature::check() const {
  for (const Argument& wanted : arguments) {
    const Tensor& given = *wanted.tensor;
    if (!given && !wanted.needed) continue;
    if (given.dtype != wanted.dtype || given.rows != wanted.rows || given.cols != wanted.cols ||
        given.size() == 0) {
      fail("{}: `{}` should be {}[{}, {}] and not empty, and is {}", name, wanted.name,
           name_of(wanted.dtype), wanted.rows, wanted.cols, given.describe());
    }
    if (!wanted.strided && !given.contiguous()) {
      fail("{}: `{}` should be contiguous", name, wanted.name);
    }
  }
}

int64_t Signature::bytes() const {
  int64_t total = 0;
  for (const Argument& argument : arguments) {
    total += argument.tensor->bytes() * (argument.access == Access::kUpdate ? 2 : 1);
  }
  return total;
}

void require(bool holds, std::string_view message) {
  if (!holds) fail("{}", message);
}

}  // namespace weft::ops
