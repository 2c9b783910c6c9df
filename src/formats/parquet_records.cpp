// Puts Parquet's columns back together as rows. Field numbers are parquet.thrift's.

#include <fcntl.h>

#include <deque>
#include <memory>
#include <nlohmann/json.hpp>

#include "formats/parquet_column.h"
#include "formats/records.h"

namespace weft {
namespace {

constexpr int64_t kRequired = 0, kRepeated = 2;  // Between them, optional.

constexpr int kMaxSchemaDepth = 64;
constexpr int64_t kValueOverhead = 64;  // About what a value takes in memory, beside its text.

struct Node {
  std::string name;
  int64_t repetition = kRequired;
  bool is_list = false;
  Levels levels;  // Those of an entry in which this node is present.
  std::vector<Node> children;
  size_t first_leaf = 0;  // Its columns are [first_leaf, end_leaf).
  size_t end_leaf = 0;
};

// The schema is a tree, listed depth first.
Node take_node(std::span<const Thrift>& elements, Levels above, size_t first_leaf, int depth) {
  if (elements.empty()) refuse("it is damaged: its schema ends early");
  if (depth > kMaxSchemaDepth) refuse("its schema nests deeper than {} levels", kMaxSchemaDepth);
  const Thrift element = elements.front();
  elements = elements.subspan(1);
  constexpr int64_t kListType = 3;  // As both a ConvertedType and a LogicalType.
  Node node{.name = std::string(element[4].text()),
            .repetition = depth == 0 ? kRequired : element[3].integer(),
            .is_list = element.integer_or(6, 0) == kListType ||
                       (element.find(10) && element[10].find(kListType)),
            .levels = above,
            .first_leaf = first_leaf,
            .end_leaf = first_leaf};
  node.levels.definition += node.repetition != kRequired ? 1 : 0;
  node.levels.repetition += node.repetition == kRepeated ? 1 : 0;
  const int64_t children = element.integer_or(5, 0);
  if (children > kMaxColumns) refuse("it has more than {} columns", kMaxColumns);
  for (int64_t i = 0; i < children; ++i) {
    node.children.push_back(take_node(elements, node.levels, node.end_leaf, depth + 1));
    node.end_leaf = node.children.back().end_leaf;
  }
  if (node.children.empty()) ++node.end_leaf;
  return node;
}

class ParquetReader {
 public:
  ParquetReader(const Path& path, const std::function<bool(const std::string&)>& wanted)
      : file_(path, O_RDONLY), footer_file_(file_), wanted_(wanted) {}

  std::optional<Record> next() try {
    if (row_ == 0) read_footer();
    while (left_in_group_ <= 0) {
      if (groups_.empty()) return {};
      open_group(groups_.front());
      groups_.pop_front();
    }
    --left_in_group_;
    row_bytes_ = 0;
    const auto row = std::make_shared<Json>(Json::object());
    for (const Node& column : root_.children) {
      // An unread column still has its name, for the messages that list them.
      (*row)[column.name] = columns_[column.first_leaf] ? read(column) : Json::object();
    }
    return Record{++row_, row_bytes_, [row] { return *row; }};
  } catch (const InputError& error) {
    std::string_view cause = error.what();
    refuse("{} cannot be read as Parquet: {}. Get it again, or write it with pyarrow's defaults.",
           file_.path().string(), cause.substr(0, cause.find(". ")));
  }

 private:
  void read_footer() {
    std::string_view bytes = footer_file_.bytes();
    if (bytes.size() < 12 || !bytes.ends_with(kParquetMark)) refuse("it is cut short");
    bytes.remove_suffix(4);
    const auto size = ByteReader(bytes.substr(bytes.size() - 4)).little_endian<uint32_t>();
    if (size > bytes.size() - 8) refuse("it is damaged: its footer is larger than the file");
    ByteReader reader(bytes.substr(bytes.size() - 4 - size));
    const Thrift footer = Thrift::take_struct(reader);

    const std::vector<Thrift> schema = footer[2].list(), groups = footer[4].list();
    std::span elements(schema);
    root_ = take_node(elements, {}, 0, 0);
    groups_.assign(groups.begin(), groups.end());
  }

  void open_group(const Thrift& group) {
    const std::vector<Thrift> chunks = group[1].list();
    if (chunks.size() != root_.end_leaf) refuse("it is damaged: a row group lacks columns");
    columns_.clear();
    columns_.resize(chunks.size());
    group_file_.emplace(file_);  // A mapping of its own, so that the last group's pages are let go.
    left_in_group_ = group[3].integer();
    for (const Node& column : root_.children) {
      if (left_in_group_ > 0 && wanted_(column.name)) open_leaves(column, chunks);
    }
  }

  void open_leaves(const Node& node, const std::vector<Thrift>& chunks) {
    for (const Node& child : node.children) open_leaves(child, chunks);
    if (!node.children.empty()) return;
    columns_[node.first_leaf].emplace(group_file_->bytes(), chunks[node.first_leaf][3],
                                      node.levels);
  }

  // All the leaves under a node agree on its shape, so the first one's levels tell it.
  Json read(const Node& node, bool wraps_element = false) {
    const ParquetColumn& first = *columns_[node.first_leaf];
    if (first.levels().definition < node.levels.definition) {
      for (size_t leaf = node.first_leaf; leaf < node.end_leaf; ++leaf) take(leaf);
      return node.repetition == kRepeated ? Json::array() : Json();
    }
    if (node.repetition != kRepeated) return read_present(node);
    Json list = Json::array();
    do {
      list.push_back(wraps_element ? read(node.children.front()) : read_present(node));
    } while (first.levels().repetition == node.levels.repetition);
    return list;
  }

  Json read_present(const Node& node) {
    if (node.children.empty()) return take(node.first_leaf);
    // A list is a group that holds a repeated group, which as a rule holds just the element.
    if (node.is_list && node.children.size() == 1) {
      return read(node.children.front(), node.children.front().children.size() == 1);
    }
    Json object = Json::object();
    for (const Node& child : node.children) {
      row_bytes_ += std::ssize(child.name) + kValueOverhead;
      object[child.name] = read(child);
    }
    return object;
  }

  // A few bytes can stand for billions of values, so a row is measured as it grows.
  Json take(size_t leaf) {
    Json value = columns_[leaf]->take();
    row_bytes_ += kValueOverhead + (value.is_string() ? value.get_ref<std::string&>().size() : 0);
    if (row_bytes_ > kMaxRecordBytes) {
      refuse("row {} is larger than the limit of {}", row_ + 1, format_bytes(kMaxRecordBytes));
    }
    return value;
  }

  File file_;
  MappedFile footer_file_;
  std::function<bool(const std::string&)> wanted_;
  Node root_;
  std::deque<Thrift> groups_;  // Those still to read.

  std::optional<MappedFile> group_file_;
  std::vector<std::optional<ParquetColumn>> columns_;  // By leaf; only the wanted are open.
  int64_t left_in_group_ = 0;
  int64_t row_ = 0;
  int64_t row_bytes_ = 0;
};

}  // namespace

Records parquet_records(const Path& path, const std::function<bool(const std::string&)>& wanted) {
  return [reader = std::make_shared<ParquetReader>(path, wanted)] { return reader->next(); };
}

}  // namespace weft
