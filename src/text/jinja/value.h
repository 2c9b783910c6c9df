#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "text/jinja/text.h"

namespace weft::jinja {

class Value;
struct Node;
struct List;
struct Dict;
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

struct Undefined {
  std::string_view name;  // For messages.
};
struct None {};
struct Namespace {
  Entries* entries;  // The rendering owns them, so a namespace that holds itself is no leak.
};
struct Loop {
  std::shared_ptr<const List> list;
  int64_t index;
};
struct Callable {
  const Node* macro;  // Null for a method that was named and not called.
};

// A Python value, as far as templates use them. Immutable but for namespaces, and cheap to copy.
class Value {
 public:
  Value() = default;
  template <class T>
    requires std::is_same_v<T, bool> || std::is_same_v<T, int64_t> || std::is_same_v<T, double> ||
             std::is_same_v<T, Undefined> || std::is_same_v<T, None> ||
             std::is_same_v<T, Namespace> || std::is_same_v<T, Loop> || std::is_same_v<T, Callable>
  Value(T plain) : state_(std::move(plain)) {}
  Value(Text text) : state_(std::make_shared<const Text>(std::move(text))) {}
  Value(Items items, bool is_tuple = false);
  Value(Entries entries);

  // A copy that must not outlive this value, and that threads can make without contending.
  Value borrow() const;

  // Adds to a list that nothing else holds, and says whether this is one.
  bool extend_in_place(const Value& more);

  // Null where the value is of another type.
  template <class T>
  const T* get() const {
    if constexpr (std::is_same_v<T, Text> || std::is_same_v<T, List> || std::is_same_v<T, Dict>) {
      const auto* shared = std::get_if<std::shared_ptr<const T>>(&state_);
      return shared != nullptr ? shared->get() : nullptr;
    } else {
      return std::get_if<T>(&state_);
    }
  }
  template <class T>
  bool is() const {
    return get<T>() != nullptr;
  }
  bool is_absent() const { return is<Undefined>() || is<None>(); }
  bool is_integer() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integer() || is<double>(); }

  // These refuse a value of another type.
  const Text& text() const;
  const Entries& entries() const;
  int64_t integer() const;
  double number() const;
  // What a loop over the value goes through: items, keys or characters.
  std::shared_ptr<const List> sequence() const;
  [[noreturn]] void refuse_as(std::string_view wanted) const;

  explicit operator bool() const;
  bool operator==(const Value& other) const;
  bool operator<(const Value& other) const;

 private:
  int depth() const;

  std::variant<Undefined, None, bool, int64_t, double, std::shared_ptr<const Text>,
               std::shared_ptr<const List>, std::shared_ptr<const Dict>, Namespace, Loop, Callable>
      state_;
};

struct List {
  Items items;
  bool is_tuple;
  int depth;
};

struct Dict {
  Entries entries;
  int depth;
};

// Null where the key is missing.
const Value* find(const Entries& entries, const Value& key);
const Value* find(const Entries& entries, std::string_view key);
void assign(Entries& entries, Value key, Value value);

// The arguments of a call, without the value that a filter, test or method is applied to.
struct Arguments {
  Items positional;
  std::vector<std::pair<std::string_view, Value>> named;

  // Undefined if it was not given.
  const Value& operator()(size_t position, std::string_view name = "") const;
};

}  // namespace weft::jinja
