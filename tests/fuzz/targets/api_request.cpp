// The input is the body of a request to `weft serve`. It is accepted if either the chat API or the
// completions API takes it.

#include "fuzz/targets.h"
#include "serve/query.h"

namespace weft::fuzz {

void api_request(std::string_view bytes) {
  try {
    serve::parse_query(serve::Api::kChat, bytes, {});
  } catch (const InputError&) {
    serve::parse_query(serve::Api::kCompletions, bytes, {});
  }
}

}  // namespace weft::fuzz
