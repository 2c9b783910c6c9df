#pragma once

#include "serve/fields.h"
#include "serve/query.h"

namespace weft::serve {

// Reads the fields that only a chat has. Its messages and tools become the conversation that
// training would make of them.
void read_chat(KnownFields& fields, Query& query);

}  // namespace weft::serve
