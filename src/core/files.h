#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "core/tensor.h"

namespace weft {

using Path = std::filesystem::path;

// An open file descriptor. Every failure names the file and the system's reason.
class File {
 public:
  // `flags` are those of open(2). A file that can't be opened is bad input.
  File(Path path, int flags);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  // An unnamed file in $TMPDIR, which disappears once it is closed and unmapped.
  static File temporary();

  const Path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const;

  // Fills as much of `buffer` as the file has left, and returns that many bytes.
  int64_t read(std::span<char> buffer);
  void write(std::string_view bytes);
  void sync();

 private:
  File(int descriptor, Path path) : path_(std::move(path)), descriptor_(descriptor) {}

  Path path_;
  int descriptor_;
};

// A whole file, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  explicit MappedFile(const File& file);

  std::string_view bytes() const { return bytes_; }
  // The bytes from `offset` on; they keep the mapping alive.
  Memory memory_at(int64_t offset) const { return {memory_, memory_.get() + offset}; }

 private:
  Memory memory_;
  std::string_view bytes_;
};

// Writes beside `path`; commit() syncs and renames into place. Without commit(), whatever stood
// at `path` is left as it was.
class AtomicFile {
 public:
  explicit AtomicFile(const Path& path);
  ~AtomicFile();

  File& file() { return file_; }
  void write(std::string_view bytes) { file_.write(bytes); }
  void commit();

 private:
  Path path_;
  File file_;
};

template <class T>
std::string_view bytes_of(std::span<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}
std::string_view bytes_of(const Tensor& contiguous_host);

// Refuses to overwrite a file unless it is empty or starts with one of `openings`, which mark it as
// an earlier output of this `kind`.
void require_replaceable(const Path& path, std::initializer_list<std::string_view> openings,
                         std::string_view kind);

// Refuses a file of more than `limit` bytes.
std::string read_file(const Path& path, int64_t limit);
void write_file(const Path& path, std::string_view bytes);  // Atomically.
void make_folder(const Path& path);

// Renames, then syncs the folder, so that the new name outlasts a power cut.
void rename_durably(const Path& from, const Path& to);

}  // namespace weft
