#include "text/jinja/text.h"

#include "core/error.h"
#include "text/utf8.h"

namespace weft::jinja {
namespace {

thread_local Budget* current = nullptr;

}  // namespace

Budget::Budget(Limits limits) : limits_(limits) { current = this; }
Budget::~Budget() { current = nullptr; }

void Budget::spend(size_t steps) {
  if (current == nullptr) return;
  if (steps > static_cast<size_t>(current->limits_.steps - current->spent_)) {
    refuse("it takes more than {} steps", current->limits_.steps);
  }
  current->spent_ += static_cast<int64_t>(steps);
}

void Budget::check_text(size_t bytes) {
  if (current != nullptr && bytes > current->limits_.text_bytes) {
    refuse("it makes a text of more than {} bytes", current->limits_.text_bytes);
  }
}

void Text::append(std::string_view bytes, Tags tags) {
  Budget::spend_on_bytes(bytes.size());
  Budget::check_text(size() + bytes.size());
  bytes_ += bytes;
  tags_.append(bytes.size(), static_cast<char>(tags));
}

void Text::append(const Text& other, size_t begin, size_t end) {
  const size_t count = std::min(end, other.size()) - begin;
  Budget::spend_on_bytes(count);
  Budget::check_text(size() + count);
  bytes_.append(other.bytes_, begin, count);
  tags_.append(other.tags_, begin, count);
}

Text Text::slice(size_t begin, size_t end) const {
  Text part;
  part.append(*this, begin, end);
  return part;
}

void Text::add_tags(Tags tags, size_t begin, size_t end) {
  Budget::spend_on_bytes(end - begin);
  char* const all = tags_.data();
  for (size_t at = begin; at < end; ++at) all[at] = static_cast<char>(all[at] | tags);
}

bool is_python_space(char32_t letter) {
  return (letter >= 0x1C && letter <= 0x1F) || utf8::is_space(letter);
}

size_t skip_python_spaces(std::string_view text, size_t at) {
  return utf8::skip(text, at, is_python_space);
}

size_t skip_python_spaces_back(std::string_view text, size_t at) {
  return utf8::skip_back(text, at, is_python_space);
}

}  // namespace weft::jinja
