#pragma once

#include "grammar/grammar.h"
#include "grammar/reply_rules.h"
#include "grammar/vocabulary.h"
#include "text/reply_format.h"

namespace weft::grammar {

// Whether the rules rule out any reply in this format.
bool restricts(const ReplyRules& rules, const ReplyFormat& format);

// The grammar of a whole reply, without its end token: any reasoning, and the answer or the calls.
Grammar reply_grammar(const ReplyRules& rules, const ReplyFormat& format,
                      const Vocabulary& vocabulary);

}  // namespace weft::grammar
