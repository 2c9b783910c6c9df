#pragma once

// From files to prompts. They are read as training reads its examples, so a prompt has the tokens
// that training puts before the reply.

#include <functional>

#include "data/options.h"
#include "data/prompt_set.h"

namespace weft {

// A prompt for each record, which needs no reply, and for each line of a text file. A record that
// is bad or too long is refused. Under --skip-bad it stays in the set instead, with its fault.
struct OpenedPrompts {
  PromptSet prompts;
  ChatForm chat_form;
  std::vector<DataPart> parts;
};
OpenedPrompts open_prompts(DataOptions options);

// The same for the `wanted` ones among the prompts that training has kept of its examples.
PromptSet select_prompts(const PromptSet& kept, const DataOptions& options,
                         const std::function<bool(uint64_t example)>& wanted);

}  // namespace weft
