#include "core/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "core/error.h"
#include "core/publish.h"
#include "core/units.h"

namespace weft {
namespace {

bool disk_is_full(int code) { return code == ENOSPC || code == EDQUOT || code == EFBIG; }

[[noreturn]] void fail_on(const Path& path, std::string_view verb, int code = errno) {
  fail("{}: cannot {}: {}.{}", path.string(), verb, std::strerror(code),
       disk_is_full(code) ? " Free some space, or write somewhere else." : "");
}

[[noreturn]] void refuse_path(const Path& path, std::string_view verb, int code) {
  if (disk_is_full(code)) fail_on(path, verb, code);
  refuse("{}: cannot {}: {}.", path.string(), verb, std::strerror(code));
}

}  // namespace

File::File(Path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0 && errno == ENOENT && (flags & O_CREAT) != 0 && path_.has_parent_path())
    refuse("there is no folder {} to write in. Make it first.", path_.parent_path().string());
  if (descriptor_ < 0) refuse_path(path_, "open", errno);
  if ((flags & O_DIRECTORY) == 0 && std::filesystem::is_directory(path_)) {
    close(descriptor_);
    refuse("{} is a folder, and a file is needed here.", path_.string());
  }
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

File File::temporary() {
  const char* folder = std::getenv("TMPDIR");
  std::string name = Path(folder != nullptr && *folder != 0 ? folder : "/tmp") / "weft-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) fail_on(name, "make a temporary file (TMPDIR names the folder)");
  unlink(name.c_str());
  return {descriptor, name};
}

int64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_on(path_, "read");
  return status.st_size;
}

int64_t File::read(std::span<char> buffer) {
  size_t filled = 0;
  while (filled < buffer.size()) {
    const ssize_t count = ::read(descriptor_, buffer.data() + filled, buffer.size() - filled);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) fail_on(path_, "read");
    if (count > 0) filled += count;
  }
  return static_cast<int64_t>(filled);
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_on(path_, "write");
    if (count > 0) bytes.remove_prefix(count);
  }
}

void File::sync() {
  // Some network and object-store file systems have no fsync for folders.
  if (fsync(descriptor_) != 0 && errno != EINVAL && errno != ENOTSUP) fail_on(path_, "write");
}

MappedFile::MappedFile(const Path& path) : MappedFile(File(path, O_RDONLY)) {}

MappedFile::MappedFile(const File& file) {
  const size_t size = file.size();
  if (size == 0) return;
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) fail_on(file.path(), "map");
  memory_ = {static_cast<std::byte*>(data), [size](std::byte* start) { munmap(start, size); }};
  bytes_ = {static_cast<const char*>(data), size};
}

AtomicFile::AtomicFile(const Path& path) : path_(path), file_(create_draft(path, false)) {}

AtomicFile::~AtomicFile() { unlink(file_.path().c_str()); }

void AtomicFile::commit() {
  file_.sync();
  rename_durably(file_.path(), path_);
}

void require_replaceable(const Path& path, std::initializer_list<std::string_view> openings,
                         std::string_view kind) {
  if (std::error_code absent; !std::filesystem::is_regular_file(path, absent)) return;
  const MappedFile file(path);
  const auto opens = [&](std::string_view opening) { return file.bytes().starts_with(opening); };
  if (!file.bytes().empty() && std::ranges::none_of(openings, opens))
    refuse("{} exists, and is not {}. Choose another name, or remove it.", path.string(), kind);
}

std::string read_file(const Path& path, int64_t limit) {
  File file(path, O_RDONLY);
  std::string bytes;
  int64_t count = file.size();  // A pipe reports 0, so always read to the end.
  for (int64_t room = count + 1; count <= limit; room = kMiB) {
    const int64_t start = std::ssize(bytes);
    bytes.resize(start + room);
    count = start + file.read(std::span(bytes).subspan(start));
    bytes.resize(count);
    if (count < start + room && count <= limit) return bytes;
  }
  refuse("{} is larger than the limit of {} for this kind of file.", path.string(),
         format_bytes(limit));
}

void write_file(const Path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

void make_folder(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) refuse_path(path, "make this folder", error.value());
}

void rename_durably(const Path& from, const Path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) fail_on(to, "write");
  File(to.has_parent_path() ? to.parent_path() : ".", O_RDONLY | O_DIRECTORY).sync();
}

}  // namespace weft
