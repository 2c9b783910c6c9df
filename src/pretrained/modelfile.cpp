#include "pretrained/modelfile.h"

#include <fmt/format.h>

#include "core/error.h"
#include "text/chat_template.h"
#include "text/conversation.h"

namespace weft {
namespace {

// The text that a template puts between two roles' messages. "" is the prompt's start or its end.
using Joints = std::map<std::pair<std::string, std::string>, std::string>;

void add_joints(const ChatTemplate& chat, const std::vector<std::string>& roles, Joints& joints) {
  const auto mark = [](size_t i) { return fmt::format("Message{}x", i); };
  Conversation conversation;
  for (size_t i = 0; i < roles.size(); ++i)
    conversation.messages.push_back({{"role", roles[i]}, {"content", mark(i)}});
  const std::string text = chat.encode(conversation, {.add_generation_prompt = true}).text;
  for (size_t i = 0, start = 0; i <= roles.size(); ++i) {
    const bool is_end = i == roles.size();
    const size_t end = is_end ? text.size() : text.find(mark(i), start);
    const std::string joint = end != std::string::npos ? text.substr(start, end - start) : "";
    const auto known =
        joints.try_emplace({i > 0 ? roles[i - 1] : "", is_end ? "" : roles[i]}, joint);
    if (end == std::string::npos || known.first->second != joint)
      refuse("this model's chat template has no simple form for Ollama. Leave --modelfile out.");
    start = end + mark(i).size();
  }
}

// Go reads a string of JSON too, and nothing in that can end the template or the Modelfile's
// quotes.
std::string go_text(const std::string& text) { return "{{ " + to_json_line(text) + " }}"; }

std::string go_template(const ChatTemplate& chat) {
  Joints joints;
  add_joints(chat, {"user"}, joints);
  add_joints(chat, {"user", "assistant", "user", "assistant", "user"}, joints);
  add_joints(chat, {"system", "user", "assistant", "user"}, joints);
  std::string text = R"({{ $last := "" }}{{ range .Messages }})";
  for (const auto& [roles, joint] : joints) {
    if (roles.second.empty()) continue;
    text += fmt::format("\n{{{{- if and (eq $last \"{}\") (eq .Role \"{}\") }}}}{}{{{{ end }}}}",
                        roles.first, roles.second, go_text(joint));
  }
  return text + "\n{{- .Content }}{{ $last = .Role }}{{ end }}" + go_text(joints.at({"user", ""}));
}

}  // namespace

std::string ollama_modelfile(const ModelFiles& files, const Path& from) {
  if (from.native().find_first_of("\"\n") != std::string::npos)
    refuse("a Modelfile can't name {:?}. Choose a plainer --out.", from.native());
  std::string text = fmt::format("FROM \"{}\"\n", from.native());
  const Tokenizer tokenizer = Tokenizer::load(files.tokenizer_folder);
  const ChatTemplate chat = ChatTemplate::load(files.tokenizer_folder, tokenizer);
  if (!chat.is_default()) text += fmt::format("TEMPLATE \"\"\"{}\"\"\"\n", go_template(chat));
  // The file's end tokens stop a reply. Ollama's own penalty would make the replies differ.
  return text + "PARAMETER repeat_penalty 1\n";
}

}  // namespace weft
