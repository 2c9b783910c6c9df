#include "data/prompt_set.h"

#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace weft {
namespace {

void read_at(const File& file, int64_t offset, void* to, int64_t bytes) {
  if (pread(file.descriptor(), to, bytes, offset) != bytes)
    fail("the temporary file {} cannot be read back.", file.path().string());
}

// The names of a valid JSON object's members, each with the text of its value on one line.
std::vector<std::pair<std::string, std::string>> members_of(std::string_view object) {
  std::vector<std::pair<std::string, std::string>> members;
  std::string text;
  int64_t depth = 0;
  for (size_t at = 0, end = 0; at < object.size(); at = end) {
    const char letter = object[at];
    end = at + 1;
    if (letter == '"') {
      while (object[end] != '"') end += object[end] == '\\' ? 2 : 1;
      ++end;
    }
    if (depth == 1 && letter == ':') {
      members.emplace_back(Json::parse(std::exchange(text, "")).get<std::string>(), "");
    } else if (depth == 1 && (letter == ',' || letter == '}')) {
      if (!members.empty()) members.back().second = std::exchange(text, "");
    } else if (depth > 0 && std::string_view(" \t\r\n").find(letter) == std::string_view::npos) {
      text += object.substr(at, end - at);
    }
    if (letter == '{' || letter == '[') ++depth;
    if (letter == '}' || letter == ']') --depth;
  }
  return members;
}

}  // namespace

std::string PromptRecord::line_with(const Json& added) const {
  const auto members = members_of(fields);
  const auto is_taken = [&](const std::string& name) {
    return std::ranges::any_of(members, [&](const auto& member) { return member.first == name; });
  };
  std::string line = "{";
  for (auto [name, value] : members) {
    if (added.contains(name)) {
      while (is_taken(name)) name.insert(0, "original_");
    }
    line += fmt::format("{}:{},", to_json_line(name), value);
  }
  return line + to_json_line(added).substr(1);
}

void PromptSet::append(const PromptRecord& p) {
  const Json parts = {p.where,      p.fields,        p.fault,
                      p.ids,        p.is_turn,       p.starts_in_reasoning,
                      p.may_reason, p.overlap,       p.text,
                      p.example,    p.chat_settings, p.expected ? Json(*p.expected) : Json()};
  const std::vector<uint8_t> bytes = Json::to_cbor(parts);
  const int64_t place[] = {bytes_, std::ssize(bytes)};
  records_.write(bytes_of(std::span(bytes)));
  places_.write(bytes_of(std::span<const int64_t>(place)));
  bytes_ += std::ssize(bytes);
  ++size_;
  skipped_ += p.fault.empty() ? 0 : 1;
  longest_ = std::max(longest_, std::ssize(p.ids));
  sum_.add(std::ssize(p.ids));
  sum_.add(bytes_of(std::span(p.ids)));
  sum_.add(p.line_with({{"expected", parts.back()}, {"is_turn", p.is_turn}}));
}

PromptRecord PromptSet::operator[](int64_t index) const {
  int64_t place[2];
  constexpr int64_t kPlaceBytes = sizeof(place);
  read_at(places_, index * kPlaceBytes, place, kPlaceBytes);
  std::vector<uint8_t> bytes(place[1]);
  read_at(records_, place[0], bytes.data(), place[1]);
  const Json parts = Json::from_cbor(bytes);
  PromptRecord prompt{.where = parts[0],
                      .fields = parts[1],
                      .fault = parts[2],
                      .ids = parts[3],
                      .is_turn = parts[4],
                      .starts_in_reasoning = parts[5],
                      .may_reason = parts[6],
                      .overlap = parts[7],
                      .text = parts[8],
                      .chat_settings = parts[10],
                      .example = parts[9]};
  if (!parts.back().is_null()) prompt.expected = parts.back().get<std::string>();
  return prompt;
}

}  // namespace weft
