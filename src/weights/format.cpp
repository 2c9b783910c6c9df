#include "weights/format.h"

#include "weights/fp8.h"

namespace weft {
namespace {

std::unique_ptr<DeviceParameter> hold_plainly(const Parameter& /*parameter*/, Backend& /*backend*/,
                                              Format::Use /*use*/) {
  return std::make_unique<DeviceParameter>();
}

}  // namespace

Format format_for(DType precision) {
  return {storage_type(precision), is_fp8(precision) ? hold_with_fp8_copy : hold_plainly};
}

}  // namespace weft
