#include "data/example_encoder.h"

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "data/conversation.h"
#include "data/message.h"
#include "text/reply_format.h"
#include "text/template_source.h"
#include "text/tokenizer_files.h"

namespace weft {
namespace {

bool says_nothing(const Json& message) {
  return message["content"].get_ref<const std::string&>().empty();
}

// The prompt of a pair of whole texts is their common prefix, up to the last whole word.
size_t shared_prompt_bytes(const std::string& chosen, const std::string& rejected) {
  const size_t shared = std::ranges::mismatch(chosen, rejected).in1 - chosen.begin();
  const size_t space = std::string_view(chosen).substr(0, shared).find_last_of(" \n");
  return space == std::string_view::npos ? 0 : space;
}

bool is_labelled_bad(const Json& fields) {
  return truth_of(fields.value("label", Json())) == false;
}

std::vector<int32_t> ids_before_learning(const Sequence& sequence) {
  const auto count = std::ranges::find(sequence.learned, 1) - sequence.learned.begin();
  return {sequence.ids.begin(), sequence.ids.begin() + count};
}

}  // namespace

ExampleEncoder::ExampleEncoder(Corpus& corpus)
    : corpus_(corpus),
      options_(corpus.options()),
      kind_(corpus.report().kind),
      keeps_bad_(kind_ == DataKind::kLabelled || (options_.learns_from_bad && !options_.kind)),
      tokenizer_(corpus.tokenizer()),
      end_token_(corpus.end_token()) {
  const std::vector<int32_t> added = tokenizer_.encode("", {.add_special = true});
  if (!added.empty() && added.front() == tokenizer_.bos()) first_token_ = added.front();
  if (options_.chat_template || !options_.template_arguments.empty()) chat_template();
}

std::vector<Sequence> ExampleEncoder::encode(const Json& fields) {
  if (fields.contains("label")) check_label(fields["label"]);
  const bool is_pair = fields.contains("rejected");
  std::vector<Sequence> sequences = encode_side(fields, is_pair ? "chosen" : "completion");
  for (Sequence& sequence : sequences) sequence.rejected = is_labelled_bad(fields);
  if (is_pair && kind_ != DataKind::kExamples) {
    for (Sequence& sequence : encode_side(fields, "rejected")) {
      sequence.rejected = true;
      sequences.push_back(std::move(sequence));
    }
  }
  for (Sequence& sequence : sequences) {
    // The first token has nothing to be predicted from.
    if (!sequence.learned.empty()) sequence.learned[0] = 0;
    if (sequence.supervised() == 0) refuse("the record has nothing to learn.");
  }
  if (!fields.contains("text")) ++(fields.contains("raw") ? raw_records_ : conversations_);
  return sequences;
}

// Data for KTO labels each reply as good or bad, and SFT would teach the bad ones too.
void ExampleEncoder::check_label(const Json& label) {
  const std::optional<bool> is_good = truth_of(label);
  if (is_good == false) {
    has_false_label_ = true;
    if (!keeps_bad_) throw LeftOut("its label is false, so its reply is not one to learn.");
  }
  if (is_good.has_value() || label == Json("")) return;
  has_other_label_ = true;
  corpus_.name_unused("the column label, which is neither true nor false");
}

std::vector<Sequence> ExampleEncoder::encode_side(const Json& fields, const std::string& reply) {
  const auto text = [&](const std::string& field) { return text_of(fields[field], field); };
  if (fields.contains("text")) return {encode_raw(text("text"), 0)};
  if (!fields.contains("raw")) return encode_chat(fields, reply);
  if (text(reply).empty()) check_silence_is_allowed(fields);
  if (!fields.contains("prompt")) {
    return {encode_raw(text(reply), shared_prompt_bytes(text("chosen"), text("rejected")))};
  }
  const std::string prompt = text("prompt");
  return {encode_raw(prompt + text(reply), prompt.size())};
}

// An empty reply is valid in a pair or as a bad one, but as an SFT target it is a fault in the
// data.
void ExampleEncoder::check_silence_is_allowed(const Json& fields) const {
  if (is_labelled_bad(fields) || (fields.contains("rejected") && kind_ != DataKind::kExamples))
    return;
  refuse("the reply is empty, so there is nothing to learn.");
}

// A token that spans the prompt's end is learned, since the reply can't begin without it.
Sequence ExampleEncoder::encode_raw(const std::string& text, size_t prompt_bytes) const {
  auto [ids, places] = tokenizer_.encode_located(text, {});
  std::vector<uint8_t> learned;
  learned.reserve(places.size() + 2);
  for (const ByteRange& place : places) learned.push_back(place.end > prompt_bytes ? 1 : 0);
  if (ids.empty() || ids.back() != end_token_ || learned.back() == 0) {
    ids.push_back(end_token_);
    learned.push_back(1);
  }
  if (first_token_ && ids.front() != *first_token_) {
    ids.insert(ids.begin(), *first_token_);
    learned.insert(learned.begin(), 0);
  }
  return {std::move(ids), std::move(learned)};
}

std::vector<Sequence> ExampleEncoder::encode_chat(const Json& fields, const std::string& reply) {
  std::vector<std::string> unused;
  Conversation conversation = to_conversation(fields, reply, unused);
  // A verdict against a conversation is against its last reply.
  if (is_labelled_bad(fields))
    std::fill(conversation.learned.begin(), conversation.learned.end() - 1, false);
  const Json& last = conversation.messages.back();
  if (last["role"] != "assistant") {
    refuse("the last turn is the {}'s, so there is nothing to learn.",
           last["role"].get<std::string>());
  }
  if (std::ranges::count(conversation.learned, true) == 0)
    throw LeftOut("each of its replies is marked as not to be learned.");
  if (conversation.learned.back() && says_nothing(last) && !last.contains("tool_calls"))
    check_silence_is_allowed(fields);

  ChatTemplate::Lessons lessons = chat_template().lessons(conversation, options_.parse_special);
  if (lessons.skips_reasoning)
    unused.emplace_back("the reasoning of replies, where the template's arguments turn it off");
  for (const std::string& what : unused) corpus_.name_unused(what);
  name_unused_keys(conversation);
  check_system_messages(conversation);
  if (lessons.adapted) adapted_ = true;
  {
    const std::lock_guard lock(mutex_);
    turn_ends_.insert(lessons.ends.begin(), lessons.ends.end());
  }
  std::vector<Sequence> sequences;
  sequences.reserve(lessons.sequences.size());
  for (auto& [ids, learned] : lessons.sequences)
    sequences.push_back({std::move(ids), std::move(learned)});
  return sequences;
}

void ExampleEncoder::find_prompt(const Json& fields, PromptRecord& prompt) {
  const std::string reply = fields.contains("rejected") ? "chosen" : "completion";
  const auto text = [&](const std::string& field) {
    return text_of(fields.value(field, Json("")), field);
  };
  if (fields.contains("text") && options_.chat) {
    find_chat_prompt({{"prompt", text("text")}}, reply, prompt);
  } else if (fields.contains("text")) {
    find_raw_prompt(text("text"), "", prompt);
  } else if (!fields.contains("raw")) {
    find_chat_prompt(fields, reply, prompt);
  } else if (fields.contains("prompt")) {
    find_raw_prompt(text("prompt"), text(reply), prompt);
  } else {
    const size_t shared = shared_prompt_bytes(text("chosen"), text("rejected"));
    find_raw_prompt(text(reply).substr(0, shared), text(reply).substr(shared), prompt);
  }
  Corpus::check_ids(prompt.ids, options_.vocab_size, "the prompt");
  if (prompt.expected == "" || is_labelled_bad(fields)) prompt.expected.reset();
  // In training, encode() has counted the record.
  if (!options_.needs_replies) ++(prompt.is_turn ? conversations_ : raw_records_);
}

// Training leaves a token that spans the prompt's end to the reply. So does this, if all that the
// prompt loses is space. With any more, the place where it ends would tell how the reply begins.
void ExampleEncoder::find_raw_prompt(const std::string& text, const std::string& reply,
                                     PromptRecord& prompt) const {
  if (stripped(text).empty()) refuse("the prompt is empty.");
  prompt.text = text;
  prompt.expected = reply;
  prompt.starts_in_reasoning = stripped(text).ends_with(kThink);
  prompt.ids = ids_before_learning(encode_raw(text, text.size()));
  if (reply.empty() || stripped(text).ends_with(text.back())) return;
  std::vector<int32_t> trained = ids_before_learning(encode_raw(text + reply, text.size()));
  const std::string whole = tokenizer_.decode(prompt.ids), start = tokenizer_.decode(trained);
  if (!whole.starts_with(start) || stripped(whole) != stripped(start)) return;
  prompt.ids = std::move(trained);
  prompt.overlap = whole.substr(start.size());
}

void ExampleEncoder::find_chat_prompt(const Json& fields, const std::string& reply,
                                      PromptRecord& prompt) {
  std::vector<std::string> unused;
  Conversation conversation = to_conversation(fields, reply, unused);
  Json& messages = conversation.messages;
  if (!options_.system.empty() && messages[0]["role"] == "system") {
    unused.emplace_back("--system, where a record has a system message of its own");
  } else if (!options_.system.empty()) {
    messages.insert(messages.begin(), message_from("system", options_.system).json);
    conversation.learned.insert(conversation.learned.begin(), false);
  }
  for (const std::string& what : unused) corpus_.name_unused(what);
  if (!conversation.tools.empty() || !conversation.arguments.empty())
    prompt.chat_settings = Json::array({conversation.tools, conversation.arguments}).dump();
  if (messages.back()["role"] == "assistant") {
    if (conversation.learned.back()) prompt.expected = written_reply(conversation);
    messages.erase(messages.size() - 1);
    conversation.learned.pop_back();
  }
  check_system_messages(conversation);
  prompt.is_turn = true;
  prompt.text = messages.back()["content"];
  prompt.ids = chat_template().prompt(conversation, options_.parse_special);
  if (prompt.ids.empty()) refuse("the prompt is empty.");
  const ReplyFormat format = ReplyFormat::of(chat_template(), conversation, prompt.ids);
  prompt.starts_in_reasoning = format.starts_in_reasoning;
  prompt.may_reason = format.may_reason;
}

// The text of the last message. Tool calls have none until the template writes them.
std::string ExampleEncoder::written_reply(Conversation conversation) {
  const Json& last = conversation.messages.back();
  if (!last.contains("tool_calls")) return last["content"];
  std::fill(conversation.learned.begin(), conversation.learned.end() - 1, false);
  const ChatTemplate::Lessons lessons =
      chat_template().lessons(conversation, options_.parse_special);
  const auto& [ids, learned] = lessons.sequences.back();
  std::vector<int32_t> reply;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (learned[i] == 0) continue;
    if (std::ranges::count(lessons.ends, ids[i]) > 0) break;
    reply.push_back(ids[i]);
  }
  return ThinkTagWriter(chat_template().reasoning_tags()).push(tokenizer_.decode(reply), true);
}

// Reports the message keys that the template ignores. Each is tested on the first conversation that
// has it.
void ExampleEncoder::name_unused_keys(const Conversation& conversation) {
  static const std::set<std::string> kUsed = {"role", "content", "tool_calls", "tool_call_id"};
  constexpr size_t kMaxKeys = 1000;
  for (const Json& message : conversation.messages) {
    const std::string role = message["role"];
    for (const auto& [key, value] : message.items()) {
      if (kUsed.contains(key) || (role == "assistant" && key == "reasoning_content")) continue;
      {
        const std::lock_guard lock(mutex_);
        if (seen_keys_.size() == kMaxKeys || !seen_keys_.emplace(role, key).second) continue;
      }
      Conversation without = conversation;
      for (Json& other : without.messages) {
        if (other["role"] == role) other.erase(key);
      }
      if (!chat_template().renders_alike(conversation, without)) continue;
      corpus_.name_unused(
          fmt::format("the key {} of {} messages", to_json_line(key.substr(0, 40)), role));
    }
  }
}

// Many templates expect one system message, at the start, and silently drop any other.
void ExampleEncoder::check_system_messages(const Conversation& conversation) {
  const Json& messages = conversation.messages;
  const auto is_system = [](const Json& m) { return m["role"] == "system" && !says_nothing(m); };
  if (std::none_of(messages.begin() + 1, messages.end(), is_system)) return;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (!is_system(messages[i])) continue;
    Conversation changed = conversation;
    changed.messages[i]["content"].get_ref<std::string&>() += ".";
    if (chat_template().renders_alike(conversation, changed)) {
      refuse(
          "the chat template leaves out message {}, which is a system message. Give the "
          "conversation only one, at its start.",
          i + 1);
    }
  }
}

const ChatTemplate& ExampleEncoder::chat_template() {
  const std::lock_guard lock(mutex_);
  try {
    if (!template_) {
      template_ =
          ChatTemplate::load(options_.model_folder, tokenizer_,
                             {options_.chat_template, options_.template_arguments, options_.clock});
    }
  } catch (const InputError& error) {
    throw SetupError(error.what());
  }
  return *template_;
}

void ExampleEncoder::finish() const {
  if (has_false_label_ && has_other_label_) {
    refuse(
        "{}: some labels mark a reply as bad, with false or 0, and others are neither true nor "
        "false. Make them all true or false, or pass --columns label= to leave them unused.",
        corpus_.name());
  }
  if (adapted_) {
    note(
        "The chat template has no place for some of the tools, calls or system prompts. It is "
        "given one, and saved so with the model.");
  }
  if (raw_records_ == 0) return;
  const Path& folder = options_.model_folder;
  if (conversations_ > 0) {
    note(
        "warning: {} records go through the chat template, and {} are plain strings that don't. "
        "Pass --chat to make those conversations too.",
        conversations_.load(), raw_records_.load());
  } else if (template_ || find_template(folder, read_tokenizer_config(folder), "default")) {
    note("The strings are joined as they are. To put them through the chat template, pass --chat.");
  }
}

ChatForm ExampleEncoder::chat_form() const {
  if (!template_) return {.turn_ends = {end_token_}};
  ChatForm form{.turn_ends = template_->end_of_turn_ids()};
  for (const int32_t id : turn_ends_) {
    if (std::ranges::count(form.turn_ends, id) == 0) form.turn_ends.push_back(id);
  }
  if (raw_records_ > 0) form.turn_ends.push_back(end_token_);
  if (template_->is_default() || options_.chat_template || !options_.template_arguments.empty() ||
      adapted_)
    form.new_template = template_->source(adapted_);
  return form;
}

}  // namespace weft
