#include "text/jinja/value.h"

#include <algorithm>

#include "core/error.h"
#include "text/utf8.h"

namespace weft::jinja {
namespace {

// Depth is limited because comparing, printing and freeing a value all recurse.
int one_deeper_than(int depth) {
  if (depth >= kMaxDepth) refuse("a value nests deeper than {} levels", kMaxDepth);
  return depth + 1;
}

}  // namespace

Value::Value(Items items, bool is_tuple) {
  Budget::spend(2 * items.size());
  int deepest = 0;
  for (const Value& item : items) deepest = std::max(deepest, item.depth());
  state_ = std::make_shared<List>(List{std::move(items), is_tuple, one_deeper_than(deepest)});
}

Value::Value(Entries entries) {
  Budget::spend(4 * entries.size());
  int deepest = 0;
  for (const auto& [key, item] : entries) deepest = std::max({deepest, key.depth(), item.depth()});
  state_ = std::make_shared<const Dict>(Dict{std::move(entries), one_deeper_than(deepest)});
}

int Value::depth() const {
  if (const auto* list = get<List>()) return list->depth;
  if (const auto* dict = get<Dict>()) return dict->depth;
  return is<Loop>() ? get<Loop>()->list->depth : 0;
}

Value Value::borrow() const {
  if (!is<Text>()) return *this;
  Value copy;
  copy.state_ = std::shared_ptr<const Text>(std::shared_ptr<void>(), get<Text>());
  return copy;
}

bool Value::extend_in_place(const Value& more) {
  const auto* shared = std::get_if<std::shared_ptr<const List>>(&state_);
  const List* added = more.get<List>();
  if (shared == nullptr || shared->use_count() != 1 || added == nullptr) return false;
  Budget::spend(2 * added->items.size());
  List& list = *std::const_pointer_cast<List>(*shared);
  list.items.insert(list.items.end(), added->items.begin(), added->items.end());
  list.depth = std::max(list.depth, added->depth);
  return true;
}

void Value::refuse_as(std::string_view wanted) const {
  constexpr std::string_view kTypes[] = {
      "an undefined value", "none",     "a boolean", "an integer",
      "a number",           "a string", "a list",    "a mapping",
      "a namespace",        "a loop",   "a function"};
  const auto* undefined = get<Undefined>();
  if (undefined != nullptr && !undefined->name.empty()) refuse("'{}' is missing", undefined->name);
  refuse("it needs {}, and has {}", wanted, kTypes[state_.index()]);
}

const Text& Value::text() const {
  if (!is<Text>()) refuse_as("a string");
  Budget::spend_on_bytes(get<Text>()->size());  // Charged in advance for whatever reads the text.
  return *get<Text>();
}

const Entries& Value::entries() const {
  if (!is<Dict>()) refuse_as("a mapping");
  return get<Dict>()->entries;
}

int64_t Value::integer() const {
  if (!is_integer()) refuse_as("an integer");
  return is<bool>() ? int64_t{*get<bool>()} : *get<int64_t>();
}

double Value::number() const {
  if (!is_number()) refuse_as("a number");
  return is<double>() ? *get<double>() : static_cast<double>(integer());
}

std::shared_ptr<const List> Value::sequence() const {
  if (const auto* list = get<List>()) {
    Budget::spend(list->items.size());
    return std::get<std::shared_ptr<const List>>(state_);
  }
  Items items;
  if (const auto* dict = get<Dict>()) {
    for (const auto& entry : dict->entries) items.push_back(entry.first);
  } else if (const auto* string = get<Text>()) {
    Budget::spend(8 * string->size());
    for (size_t at = 0; at < string->size(); at = utf8::next(string->bytes(), at)) {
      items.emplace_back(string->slice(at, utf8::next(string->bytes(), at)));
    }
  } else if (!is<Undefined>()) {
    refuse_as("a list");
  }
  return Value(std::move(items)).sequence();
}

Value::operator bool() const {
  if (const auto* string = get<Text>()) return string->size() > 0;
  if (const auto* list = get<List>()) return !list->items.empty();
  if (const auto* dict = get<Dict>()) return !dict->entries.empty();
  return is_number() ? number() != 0 : !is_absent();
}

bool Value::operator==(const Value& other) const {
  Budget::spend(1);
  if (is_integer() && other.is_integer()) return integer() == other.integer();
  if (is_number() && other.is_number()) return number() == other.number();
  if (state_.index() != other.state_.index()) return false;
  if (is<Text>()) {
    return get<Text>()->size() == other.get<Text>()->size() &&
           text().bytes() == other.get<Text>()->bytes();
  }
  if (const auto* list = get<List>()) {
    return list->is_tuple == other.get<List>()->is_tuple && list->items == other.get<List>()->items;
  }
  if (is<Dict>()) {
    return entries().size() == other.entries().size() &&
           std::ranges::all_of(entries(), [&](const auto& entry) {
             const Value* theirs = find(other.entries(), entry.first);
             return theirs != nullptr && *theirs == entry.second;
           });
  }
  if (is<Namespace>()) return get<Namespace>()->entries == other.get<Namespace>()->entries;
  return is_absent();
}

bool Value::operator<(const Value& other) const {
  Budget::spend(1);
  if (is<Text>()) return text().bytes() < other.text().bytes();
  if (is<List>() && other.is<List>()) {
    const Items& ours = get<List>()->items;
    const Items& theirs = other.get<List>()->items;
    const auto [left, right] =
        std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end());
    return right != theirs.end() && (left == ours.end() || *left < *right);
  }
  return is_integer() && other.is_integer() ? integer() < other.integer()
                                            : number() < other.number();
}

const Value* find(const Entries& entries, const Value& key) {
  if (key.is<Text>()) return find(entries, key.get<Text>()->bytes());
  for (const auto& entry : entries) {
    if (entry.first == key) return &entry.second;
  }
  return nullptr;
}

const Value* find(const Entries& entries, std::string_view key) {
  Budget::spend_on_bytes(entries.size() * (4 + key.size()));
  for (const auto& entry : entries) {
    const auto* name = entry.first.get<Text>();
    if (name != nullptr && name->bytes() == key) return &entry.second;
  }
  return nullptr;
}

void assign(Entries& entries, Value key, Value value) {
  if (const Value* old = find(entries, key)) {
    *const_cast<Value*>(old) = std::move(value);
  } else {
    entries.emplace_back(std::move(key), std::move(value));
  }
}

const Value& Arguments::operator()(size_t position, std::string_view name) const {
  static const Value absent;
  if (position < positional.size()) return positional[position];
  for (const auto& argument : named) {
    if (argument.first == name) return argument.second;
  }
  return absent;
}

}  // namespace weft::jinja
