#include "core/activity.h"

#include <sys/resource.h>

namespace weft {

int64_t Activity::progress() const {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return steps + messages + usage.ru_inblock + usage.ru_oublock;
}

Activity& this_process() {
  static Activity activity;
  return activity;
}

}  // namespace weft
