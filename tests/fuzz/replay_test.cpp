// Replays corpus/TARGET/valid and corpus/TARGET/broken through each target.

#include <gtest/gtest.h>

#include <map>

#include "core/random.h"
#include "core/units.h"
#include "fuzz/targets.h"

namespace weft::fuzz {
namespace {

struct NamedTarget {
  const char* name;
  Target* run;
};

constexpr NamedTarget kTargets[] = {{"api_request", api_request},
                                    {"jinja", jinja},
                                    {"llmc_model", llmc_model},
                                    {"llmc_tokenizer", llmc_tokenizer},
                                    {"llmc_tokens", llmc_tokens},
                                    {"npy", npy},
                                    {"records", records},
                                    {"rendezvous", rendezvous},
                                    {"reply", reply},
                                    {"safetensors", safetensors},
                                    {"schema", schema},
                                    {"tokenizer", tokenizer},
                                    {"workbook", workbook}};

void PrintTo(const NamedTarget& target, std::ostream* out) { *out << target.name; }

class Corpus : public testing::TestWithParam<NamedTarget> {
 protected:
  // Each file's name, and its bytes.
  static std::map<std::string, std::string> seeds(const char* kind) {
    std::map<std::string, std::string> found;
    const Path folder = Path(WEFT_CORPUS) / GetParam().name / kind;
    for (const Path& file : std::filesystem::directory_iterator(folder)) {
      found[file.filename()] = read_file(file, kMiB);
    }
    EXPECT_FALSE(found.empty()) << folder;
    return found;
  }
};

TEST_P(Corpus, ValidSeedsAreAccepted) {
  for (const auto& [name, bytes] : seeds("valid")) EXPECT_NO_THROW(GetParam().run(bytes)) << name;
}

TEST_P(Corpus, BrokenSeedsAreRefused) {
  for (const auto& [name, bytes] : seeds("broken")) {
    EXPECT_FALSE(accepts(GetParam().run, bytes)) << name;
  }
}

// A little fuzzing, the same on every run. Headers come first, so the damage favours the front.
TEST_P(Corpus, DamagedSeedsAreAcceptedOrRefused) {
  constexpr int kTrials = 32;
  for (const auto& [name, bytes] : seeds("valid")) {
    for (int trial = 0; trial < kTrials; ++trial) {
      const RandomKey key = RandomKey().with(name).with(trial);
      const size_t at = key.bits(0) % (1 + key.bits(1) % bytes.size());
      std::string changed = bytes;
      changed[at] = static_cast<char>(key.bits(2));
      SCOPED_TRACE(fmt::format("{}, at byte {} in trial {}", name, at, trial));
      EXPECT_NO_THROW(accepts(GetParam().run, changed));
      EXPECT_NO_THROW(accepts(GetParam().run, bytes.substr(0, at)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Corpus, testing::ValuesIn(kTargets), testing::PrintToStringParamName());

TEST(Targets, EachFolderOfTheCorpusIsReplayed) {
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(WEFT_CORPUS), {}),
            std::ssize(kTargets));
}

}  // namespace
}  // namespace weft::fuzz
