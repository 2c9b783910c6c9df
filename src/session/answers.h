#pragma once

// Replies to prompts that a caller holds in memory.

#include "infer/engine.h"
#include "session/prompter.h"

namespace weft {

// Each of `prompts` is a text, a list of messages or a list of ids. For each, returns a list of the
// job's --n replies, which are objects of `text`, `prompt_ids`, `ids`, `logprobs` and `stop`. The
// log-probabilities are at the sampling's temperature, or at 1 if that is greedy.
//
// `poll` is called after each of the engine's steps, and may throw. The engine is idle afterwards.
Json answer_prompts(Engine& engine, const Prompter& prompter, const JobConfig& config,
                    const Json& prompts, const std::function<void()>& poll);

}  // namespace weft
