#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <initializer_list>
#include <string>

#include "core/error.h"
#include "core/files.h"

namespace weft::test {

class TempFolder {
 public:
  TempFolder() {
    std::string name = std::filesystem::temp_directory_path() / "weft-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail("cannot make {}", name);
    path_ = name;
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() { std::filesystem::remove_all(path_); }

  const Path& path() const { return path_; }
  Path write(const std::string& name, std::string_view bytes) const {
    write_file(path_ / name, bytes);
    return path_ / name;
  }

 private:
  Path path_;
};

// The 256 bytes, and <|endoftext|> with the id 256.
inline void write_byte_tokenizer(const Path& folder) {
  for (const char* file : {"tokenizer.json", "tokenizer_config.json"}) {
    std::filesystem::copy_file(Path(WEFT_TINY_MODEL) / file, folder / file);
  }
}

// Whether `work` throws a Kind whose message holds each of `parts`.
template <class Kind = InputError, class Work>
testing::AssertionResult refuses(const Work& work, std::initializer_list<std::string_view> parts) {
  try {
    work();
  } catch (const Kind& error) {
    for (const std::string_view part : parts) {
      if (std::string_view(error.what()).find(part) == std::string_view::npos) {
        return testing::AssertionFailure() << '"' << error.what() << "\" lacks \"" << part << '"';
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was refused";
}

}  // namespace weft::test
