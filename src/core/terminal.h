#pragma once

// Messages on standard error.

#include "core/log.h"

namespace weft {

// On a terminal, progress is one line that is rewritten in place. Elsewhere it is a plain line
// every few seconds.
LogSink standard_error_sink();

// For every rank but one, so that a job says each thing once.
void mute_notes();
// Says why a command failed, even when notes are muted.
void log_failure(std::string_view message);

}  // namespace weft
