#pragma once

#include "text/chat_renderer.h"
#include "text/conversation.h"
#include "text/reasoning.h"

namespace weft {

// A chat template that loses no part of a conversation. Trial conversations show whether the
// model's template supports tools, calls, their results and a system prompt. For each that it
// lacks, a preamble rewrites the messages before the template reads them. The preamble is Jinja, so
// that it can be saved with the model and every server prompts as training did.
class AdaptedTemplate {
 public:
  AdaptedTemplate(const TemplateSource& source, const SortedJson& config, const std::tm& now);

  // Returns the original template, which is faster, if the preamble would change nothing.
  const ChatRenderer& renderer_for(const Conversation& conversation) const {
    return rewrites(conversation) ? renderer_ : original_;
  }
  const ChatRenderer& original() const { return original_; }
  const std::string& source() const { return source_.text; }

  // Whether the preamble changes anything in this conversation.
  bool rewrites(const Conversation& conversation) const;
  // The message with its reasoning and its calls' arguments in the form that the template reads.
  Json fitted(Json message) const;
  const std::string& reasoning_key() const { return reasoning_key_; }
  const ReasoningTags& reasoning_tags() const { return tags_; }

  // What the template writes for a conversation that has every kind of message.
  std::string sample() const;

 private:
  TemplateSource source_;
  ChatRenderer original_, renderer_;
  ReasoningTags tags_;
  bool separates_reasoning_;  // It wouldn't understand reasoning in a message's content.
  bool rewrites_tools_ = false, rewrites_calls_ = false;
  bool rewrites_results_ = false, rewrites_system_ = false;
  bool takes_arguments_as_text_ = false;
  std::string reasoning_key_ = "reasoning_content";
};

}  // namespace weft
