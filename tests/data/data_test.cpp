#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "data/open.h"
#include "data/packer.h"
#include "data/sampler.h"
#include "formats/llmc_tokens.h"
#include "support/testing.h"
#include "text/tokenizer.h"

namespace weft {
namespace {

using test::refuses;
using Ids = std::vector<int32_t>;

constexpr int32_t kEnd = 256;
constexpr int32_t kNo = kNoTarget;

TEST(Sampler, VisitsEveryRowOnceAnEpochInANewOrder) {
  for (const int64_t rows : {1, 2, 17, 64, 65, 1000}) {
    std::set<std::vector<int64_t>> orders;
    for (int64_t run = 0; run < 6; ++run) {
      const Sampler sampler(rows, run / 3, true);
      std::vector<int64_t> order(rows);
      for (int64_t i = 0; i < rows; ++i) order[i] = sampler.row_at(run % 3 * rows + i);
      orders.insert(order);
      std::ranges::sort(order);
      for (int64_t i = 0; i < rows; ++i) ASSERT_EQ(order[i], i);
    }
    EXPECT_TRUE(rows < 17 || orders.size() == 6) << rows;
  }
  EXPECT_EQ(Sampler(10, 1, false).row_at(23), 3);
  EXPECT_LT(Sampler(5'000'000'000, 1, true).row_at(int64_t{1} << 40), 5'000'000'000);
}

TEST(Sampler, MakesAllOrdersEquallyLikely) {
  constexpr int kEpochs = 24000;
  const Sampler sampler(4, 0, true);
  std::map<int64_t, int> counts;
  for (int64_t at = 0; at < 4 * kEpochs; at += 4) {
    ++counts[16 * sampler.row_at(at) + 4 * sampler.row_at(at + 1) + sampler.row_at(at + 2)];
  }
  EXPECT_EQ(counts.size(), 24);
  // Five standard deviations of a binomial count.
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 1000, 5 * std::sqrt(1000.0));
}

TEST(Packer, PlacesEveryItemOnceWithinTheCapacity) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    const RandomKey key{seed};
    const int64_t capacity = 1 + key.bits(0) % 200;
    std::vector<int64_t> lengths(key.bits(1) % 100);
    for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = 1 + key.bits(2 + i) % capacity;
    Ids all(lengths.size());
    std::iota(all.begin(), all.end(), 0);

    for (const RowPacking packing : {RowPacking::kNone, RowPacking::kInOrder, RowPacking::kTight}) {
      Ids placed;
      int64_t half_empty = 0, room = 0;
      for (const Ids& row : pack(lengths, capacity, packing)) {
        ASSERT_TRUE(packing != RowPacking::kNone || row.size() == 1);
        ASSERT_TRUE(packing != RowPacking::kInOrder || lengths[row.at(0)] > room);
        room = capacity;
        for (const int32_t item : row) room -= lengths[item];
        ASSERT_GE(room, 0);
        half_empty += 2 * room >= capacity ? 1 : 0;
        placed.insert(placed.end(), row.begin(), row.end());
      }
      if (packing == RowPacking::kTight) {
        ASSERT_LE(half_empty, 1);  // Two would have been one.
        std::ranges::sort(placed);
      }
      ASSERT_EQ(placed, all);
    }
  }
}

// Data for a model whose tokens are bytes.
class Data : public testing::Test {
 protected:
  Data() { test::write_byte_tokenizer(folder.path()); }

  void add(const std::string& name, std::string_view bytes) {
    options.files.push_back(folder.write(name, bytes));
  }
  void add_shard(const std::string& name, const Ids& ids, int64_t vocab_size) {
    TokenShardWriter writer(folder.path() / name, vocab_size);
    writer.append(ids);
    writer.commit();
    options.files.push_back(folder.path() / name);
  }
  // Examples of 4 to 26 tokens; each starts with its own number.
  void add_numbered(int count) {
    std::string lines;
    for (int i = 0; i < count; ++i) {
      lines += fmt::format("{{\"prompt\": \"{}:\", \"completion\": \"{}\"}}\n", i,
                           std::string(1 + RandomKey{}.bits(i) % 19, 'x'));
    }
    add("numbered.jsonl", lines);
    options.seq = 64;
  }

  static Batch all_of(const Dataset& data) {
    Batch batch;
    for (int64_t row = 0; row < data.rows(); ++row) {
      const int64_t before = batch.size();
      data.append_row(row, batch);
      EXPECT_LE(batch.size() - before, data.row_tokens());
    }
    return batch;
  }
  Batch read() const { return all_of(*open_dataset(options)); }
  Ids ids(std::string_view text) const { return Tokenizer::load(folder.path()).encode(text); }
  std::vector<int> numbers_in(const Dataset& data) const {
    const Tokenizer tokenizer = Tokenizer::load(folder.path());
    const Batch batch = all_of(data);
    std::vector<int> numbers(batch.sequences());
    for (size_t i = 0; i < numbers.size(); ++i) {
      numbers[i] = std::stoi(tokenizer.decode(
          std::span(batch.tokens).subspan(batch.starts[i], batch.starts[i + 1] - batch.starts[i])));
    }
    return numbers;
  }
  testing::AssertionResult is_refused(std::initializer_list<std::string_view> parts) const {
    return refuses([&] { open_dataset(options); }, parts);
  }

  test::TempFolder folder;
  DataOptions options{.seq = 3, .vocab_size = 257, .shuffle = false, .model_folder = folder.path()};
};

TEST_F(Data, ALoneTextIsCutAtAStrideOfSeq) {
  add("a.txt", "abcdefghi");
  const Batch batch = read();
  EXPECT_EQ(batch.tokens, ids("abcdef"));
  EXPECT_EQ(batch.targets, ids("bcdefg"));
  EXPECT_EQ(batch.starts, (Ids{0, 3, 6}));
  options.keep_tail = true;
  EXPECT_EQ(read().targets, ids("bcdefghi"));
  EXPECT_EQ(read().starts, (Ids{0, 3, 6, 8}));
}

TEST_F(Data, FilesFormOneStream) {
  add("a.txt", "ab");
  add("b.jsonl", "{\"text\": \"c\"}\n\n{\"text\": \"d\"}");
  add_shard("c.bin", ids("ef"), 257);
  add_shard("d.bin", ids("g"), 100000);
  add("e.txt", "hi");
  options.keep_tail = true;
  EXPECT_EQ(read().targets, ids("b<|endoftext|>c<|endoftext|>d<|endoftext|>efghi"));
}

TEST_F(Data, GlobsAndFoldersAreSorted) {
  make_folder(folder.path() / "in/.hidden");
  for (const std::string name : {"b.txt", "a.txt", "README.md", "c.py", ".hidden/d.txt"}) {
    folder.write("in/" + name, name.substr(0, 1));
  }
  options.keep_tail = true;
  for (const char* pattern : {"in", "in/*.txt"}) {
    options.files = {folder.path() / pattern};
    EXPECT_EQ(read().targets, ids("<|endoftext|>b"));
  }
  options.files = {folder.path() / "in/*.jsonl"};
  EXPECT_TRUE(is_refused({"in/*.jsonl", "no such file"}));
}

TEST_F(Data, ShardsNeedNoTokenizerAndMustFitTheVocabulary) {
  add_shard("a.bin", {1, 2, 3, 300, 5}, 1000);
  options.model_folder = "";
  EXPECT_TRUE(is_refused({"a.bin: token 4 has the id 300", "vocabulary of 257"}));
  options.vocab_size = 301;
  EXPECT_EQ(read().targets, (Ids{2, 3, 300}));
}

TEST_F(Data, RefusesTooLittle) {
  add("short.txt", "abc");
  EXPECT_TRUE(is_refused({"short.txt gives 3 tokens", "--seq 2"}));
  options.files.clear();
  add("none.jsonl", "[]");
  EXPECT_TRUE(is_refused({"none.jsonl is empty"}));
  options.files.clear();
  add("empty.txt", "");
  EXPECT_TRUE(is_refused({"empty.txt is empty"}));
}

TEST_F(Data, TheFingerprintFollowsTheRows) {
  std::set<uint64_t> prints;
  const auto is_new = [&] { return prints.insert(open_dataset(options)->fingerprint()).second; };
  for (const std::string name : {"a.md", "a.csv"}) {
    options.files.clear();
    options.seq = 8;
    add(name, "prompt,completion\na,bcd\ne,f\ng,h\ni,j");
    EXPECT_TRUE(is_new());
    EXPECT_FALSE(is_new());
    folder.write(name, "prompt,completion\nab,cd\ne,f\ng,h\ni,j");
    EXPECT_TRUE(is_new());
    options.seq = 5;
    EXPECT_TRUE(is_new());
  }
}

TEST_F(Data, ACompletionAndItsEndAreLearned) {
  add("a.csv", "prompt,completion\nab,c\nd,ef\n");
  options.seq = 8;
  const Batch batch = read();
  EXPECT_EQ(batch.tokens, ids("abc<|endoftext|>def<|endoftext|>"));
  EXPECT_EQ(batch.targets, (Ids{kNo, ids("c")[0], kEnd, kNo, ids("e")[0], ids("f")[0], kEnd, kNo}));
  EXPECT_EQ(batch.starts, (Ids{0, 4, 8}));
  EXPECT_EQ(open_dataset(options)->rows(), 1);
  options.no_pack = true;
  EXPECT_EQ(open_dataset(options)->rows(), 2);
}

TEST_F(Data, OverlongExamplesAreCounted) {
  add("a.csv", "prompt,completion\nab,cdef\nabcdef,g\n");
  const DataReport report = inspect_data(options, 0);
  EXPECT_EQ(report.truncated, 1);
  EXPECT_EQ(report.too_long, 1);
  EXPECT_EQ(report.supervised_tokens, 1);
  EXPECT_EQ(read().tokens, ids("abc"));
  options.overlong = Overlong::kSkip;
  EXPECT_TRUE(is_refused({"nothing to learn", "--seq 8"}));
}

TEST_F(Data, PairsStayWhole) {
  add("a.csv", "prompt,chosen,rejected\na,b,\nc,d,e\nf,g,h\n");
  const auto data = open_dataset(options);
  EXPECT_EQ(data->kind(), DataKind::kPairs);
  EXPECT_EQ(data->row_tokens(), 6);
  Batch batch;
  data->append_row(0, batch);
  EXPECT_EQ(batch.tokens, ids("ab<|endoftext|>a<|endoftext|>"));
  EXPECT_EQ(batch.targets, (Ids{ids("b")[0], kEnd, kNo, kEnd, kNo}));
  EXPECT_EQ(batch.starts, (Ids{0, 3, 5}));
}

TEST_F(Data, PackingLosesNothingAndIsTight) {
  constexpr int kCount = 20000;  // More than one window.
  add_numbered(kCount);
  std::vector<int> all(kCount);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_EQ(numbers_in(*open_dataset(options)), all);

  options.shuffle = true;
  const auto data = open_dataset(options);
  std::vector<int> numbers = numbers_in(*data);
  EXPECT_NE(numbers, all);
  std::ranges::sort(numbers);
  EXPECT_EQ(numbers, all);
  EXPECT_GT(all_of(*data).size(), data->rows() * *options.seq * 97 / 100);
}

TEST_F(Data, ASplitHoldsOutWholeExamples) {
  add_numbered(50);
  EXPECT_EQ(numbers_in(*open_split(options, 0.04).validation), (std::vector{48, 49}));
  options.shuffle = true;
  const auto [training, validation, prompts] = open_split(options, 0.2);
  const std::vector<int> trained = numbers_in(*training), held = numbers_in(*validation);
  std::set<int> all(trained.begin(), trained.end());
  all.insert(held.begin(), held.end());
  EXPECT_EQ(trained.size(), 40);
  EXPECT_EQ(held.size(), 10);
  EXPECT_EQ(all.size(), 50);
  EXPECT_TRUE(refuses([&] { open_split(options, 0.999); }, {"too few examples"}));
}

TEST_F(Data, ASplitHoldsOutTheStreamsTail) {
  add("a.txt", "abcdefghij");
  const auto [training, validation, prompts] = open_split(options, 0.3);
  EXPECT_EQ(all_of(*training).targets, ids("bcdefg"));
  EXPECT_EQ(all_of(*validation).tokens, ids("hi"));
}

TEST_F(Data, ADefaultOrOverridingTemplateIsHandedOn) {
  add("a.csv", "instruction,output\na,b\n");
  options.seq = 200;
  EXPECT_TRUE(open_dataset(options)->chat_form().new_template);
  const std::string own = "{% for m in messages %}{{ m.content }};{% endfor %}";
  const Path file = folder.write("chat_template.jinja", own);
  EXPECT_FALSE(open_dataset(options)->chat_form().new_template);
  options.chat_template = file;
  EXPECT_EQ(open_dataset(options)->chat_form().new_template, own);
}

}  // namespace
}  // namespace weft
