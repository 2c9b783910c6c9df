#include "formats/safetensors.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>

#include "core/error.h"
#include "core/input.h"
#include "core/units.h"
#include "formats/checksum.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

// Sorted, since an index may name 100,000 tensors. What is read is never copied or printed, so no
// depth of nesting can overflow the stack.
using SortedJson = nlohmann::json;

static_assert(std::endian::native == std::endian::little,
              "weight files are mapped without conversion");

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr std::string_view kGetItAgain = "Download or copy it again.";

constexpr std::pair<DType, std::string_view> kDTypeNames[] = {
    {DType::kF32, "F32"}, {DType::kBF16, "BF16"}, {DType::kF16, "F16"}, {DType::kI32, "I32"}};

// Every dtype's name holds its width: U8, F8_E4M3, BF16. 0 for a name that doesn't.
int64_t bits_in(std::string_view dtype_name) {
  if (dtype_name == "BOOL") return 8;
  int64_t bits = 0;
  const size_t digit = std::min(dtype_name.find_first_of("123456789"), dtype_name.size());
  std::from_chars(dtype_name.data() + digit, dtype_name.data() + dtype_name.size(), bits);
  return bits;
}

std::string_view header_of(std::string_view bytes, const std::string& file) {
  if (bytes.starts_with("version https://git-lfs")) {
    refuse("{} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.", file);
  }
  uint64_t length = 0;
  if (bytes.size() < sizeof length) {
    refuse("{} has only {} bytes, so it is cut short. {}", file, bytes.size(), kGetItAgain);
  }
  std::memcpy(&length, bytes.data(), sizeof length);
  if (length > kMaxHeaderBytes) {
    if (bytes.substr(0, 8).find('<') != std::string_view::npos) {
      refuse("{} is a web page, not the weights. Download the file itself, from /resolve/.", file);
    }
    refuse("{} is not a safetensors file: its header would take {} bytes. {}", file, length,
           kGetItAgain);
  }
  if (length > bytes.size() - sizeof length) {
    refuse("{} is cut short inside its header. {}", file, kGetItAgain);
  }
  return bytes.substr(sizeof length, length);
}

// Empty unless entry[key] is a list of integers from 0 to 2^63 - 1.
std::optional<std::vector<int64_t>> sizes_at(const SortedJson& entry, const char* key) {
  if (!entry.contains(key) || !entry[key].is_array()) return {};
  std::vector<int64_t> sizes;
  for (const SortedJson& size : entry[key]) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0) return {};
    sizes.push_back(size);
  }
  return sizes;
}

bool takes_exactly(const StoredTensor& stored, int64_t bytes) {
  // Zero sizes are skipped, so that an overflow among the other sizes is still caught.
  int64_t bits = bits_in(stored.dtype_name);
  for (const int64_t size : stored.shape) {
    if (size != 0 && __builtin_mul_overflow(bits, size, &bits)) return false;
  }
  if (bits == 0) return false;
  return bytes == (std::ranges::count(stored.shape, 0) > 0 ? 0 : (bits - 1) / 8 + 1);
}

int64_t bytes_in(std::string_view dtype_name, const std::vector<int64_t>& shape) {
  int64_t bits = bits_in(dtype_name);
  for (const int64_t size : shape) bits *= size;
  return bits / 8 + (bits % 8 != 0 ? 1 : 0);
}

std::string header_for(const std::vector<TensorToWrite>& tensors) {
  SortedJson header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const TensorToWrite& tensor : tensors) {
    if (header.contains(tensor.name)) fail("two tensors are named {}", tensor.name);
    header[tensor.name] = {{"dtype", tensor.dtype_name},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes}}};
    offset += tensor.bytes;
  }
  std::string text = header.dump();
  const int64_t length = round_up(std::ssize(text), 8);
  text.resize(length, ' ');
  return std::string(bytes_of(std::span(&length, 1))) + text;
}

bool is_weights_file(const std::string& name) {
  return name == kWeightsFile || name == kWeightsIndexFile ||
         (name.starts_with("model-") && name.find("-of-") != std::string::npos &&
          name.ends_with(".safetensors"));
}

}  // namespace

Tensor released_after_use(const Tensor& mapped) {
  Tensor view = mapped;
  view.memory = {mapped.memory.get(), [mapped](std::byte* start) {
                   const auto into_page = reinterpret_cast<uintptr_t>(start) % getpagesize();
                   madvise(start - into_page, into_page + mapped.bytes(), MADV_DONTNEED);
                 }};
  return view;
}

Tensor StoredTensor::tensor() const {
  const auto* dtype = std::ranges::find(kDTypeNames, dtype_name, [](auto n) { return n.second; });
  if (dtype == std::end(kDTypeNames)) {
    refuse("{}: {} is stored as {}. Use a copy of the model in F32, BF16 or F16.", file.string(),
           name, dtype_name);
  }
  int64_t rows = 1;
  for (size_t i = 0; i + 1 < shape.size(); ++i) rows *= shape[i];
  return Tensor::over(memory, dtype->first, rows, shape.empty() ? 1 : shape.back());
}

Tensor StoredTensor::bytes() const {
  return Tensor::over(memory, DType::kE4M3, 1, bytes_in(dtype_name, shape));
}

TensorToWrite::TensorToWrite(std::string key, DType type, std::vector<int64_t> sizes,
                             std::function<Tensor()> values)
    : TensorToWrite(std::move(key), type, std::move(sizes), 1,
                    [whole = std::move(values)](int64_t /*part*/) { return whole(); }) {}

TensorToWrite::TensorToWrite(std::string key, DType type, std::vector<int64_t> sizes, int64_t count,
                             std::function<Tensor(int64_t part)> values)
    : name(std::move(key)),
      dtype_name(std::ranges::find(kDTypeNames, type, [](auto n) { return n.first; })->second),
      shape(std::move(sizes)),
      bytes(bytes_in(dtype_name, shape)),
      parts(count),
      dtype(type),
      fetch(std::move(values)) {}

TensorToWrite::TensorToWrite(std::string key, const StoredTensor& stored)
    : name(std::move(key)),
      dtype_name(stored.dtype_name),
      shape(stored.shape),
      bytes(stored.bytes().size()),
      dtype(stored.bytes().dtype),
      fetch([all = stored.bytes()](int64_t /*part*/) { return released_after_use(all); }) {}

TensorMap read_safetensors(const Path& file) {
  const MappedFile mapped(file);
  const std::string path = file.string();
  const std::string_view text = header_of(mapped.bytes(), path);
  const SortedJson header = SortedJson::parse(text, nullptr, false);
  if (!header.is_object()) refuse("{}: its header is not a JSON object. {}", path, kGetItAgain);
  const int64_t body = 8 + std::ssize(text);

  TensorMap tensors;
  std::set<std::tuple<int64_t, int64_t, std::string>> extents;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const auto shape = sizes_at(entry, "shape");
    const auto offsets = sizes_at(entry, "data_offsets");
    const bool typed = entry.contains("dtype") && entry["dtype"].is_string();
    if (!typed || !shape || !offsets || offsets->size() != 2) {
      refuse("{}: {} lacks a valid dtype, shape or data_offsets. {}", path, name, kGetItAgain);
    }
    const int64_t begin = offsets->front(), end = offsets->back();
    StoredTensor stored{file, name, entry["dtype"], *shape};
    if (!takes_exactly(stored, end - begin)) {
      refuse("{}: {} is {}[{}], which doesn't match its {} bytes. {}", path, name,
             stored.dtype_name, fmt::join(stored.shape, ", "), end - begin, kGetItAgain);
    }
    if (const int64_t missing = end - (std::ssize(mapped.bytes()) - body); missing > 0) {
      refuse("{} is cut short: {} ends {} past the end of the file. {}", path, name,
             format_bytes(missing), kGetItAgain);
    }
    stored.memory = mapped.memory_at(body + begin);
    tensors[name] = std::move(stored);
    extents.emplace(begin, end, name);
  }
  int64_t taken = 0, covered = 0;
  for (const auto& [begin, end, name] : extents) {
    if (begin < taken) refuse("{}: {} overlaps another tensor. {}", path, name, kGetItAgain);
    taken = end;
    covered += end - begin;
  }
  if (const int64_t spare = std::ssize(mapped.bytes()) - body - covered; spare > 0) {
    refuse("{} is damaged: {} of it belong to no tensor. {}", path, format_bytes(spare),
           kGetItAgain);
  }
  return tensors;
}

std::map<std::string, std::string> read_weights_index(const Path& index) {
  const SortedJson whole = SortedJson::parse(read_text(index, kMaxHeaderBytes), nullptr, false);
  const auto names = whole.find("weight_map");
  if (names == whole.end() || !names->is_object() || names->empty()) {
    refuse("{} is not JSON with a weight_map. {}", index.string(), kGetItAgain);
  }
  std::map<std::string, std::string> shards;
  for (const auto& [name, shard] : names->items()) {
    const std::string file = shard.is_string() ? shard.get<std::string>() : "";
    if (!file.ends_with(".safetensors") || file.find_first_of("/\0", 0, 2) != std::string::npos) {
      refuse("{} puts {} in '{}', which is not a safetensors file beside it. {}", index.string(),
             name, file, kGetItAgain);
    }
    shards[name] = file;
  }
  return shards;
}

void refuse_pickled_weights(std::string_view model) {
  refuse(
      "{} has its weights only as pytorch_model.bin, which needs Python to read. Load it once in "
      "Transformers, and save_pretrained() will write safetensors.",
      model);
}

TensorMap read_model_weights(const Path& folder) {
  const auto has = [&](const char* name) {
    std::error_code unreadable;
    return fs::exists(fs::symlink_status(folder / name, unreadable));
  };
  if (has(kWeightsFile)) return read_safetensors(folder / kWeightsFile);
  if (!has(kWeightsIndexFile)) {
    if (has("pytorch_model.bin") || has("pytorch_model.bin.index.json")) {
      refuse_pickled_weights(folder.string());
    }
    refuse("{} has no {}. Add the weights, or pass --from-scratch.", folder.string(), kWeightsFile);
  }
  std::map<std::string, TensorMap> shards;
  TensorMap tensors;
  for (const auto& [name, shard] : read_weights_index(folder / kWeightsIndexFile)) {
    if (!shards.contains(shard)) shards[shard] = read_safetensors(folder / shard);
    if (!tensors.insert(shards[shard].extract(name)).inserted) {
      refuse("{} lacks {}, which the index says it holds. {}", (folder / shard).string(), name,
             kGetItAgain);
    }
  }
  return tensors;
}

uint64_t write_safetensors(const Path& file, const std::vector<TensorToWrite>& tensors) {
  AtomicFile out(file);
  Checksum checksum;
  const auto put = [&](std::string_view bytes) {
    checksum.add(bytes);
    out.write(bytes);
  };
  put(header_for(tensors));
  for (const TensorToWrite& wanted : tensors) {
    for (int64_t part = 0; part < wanted.parts; ++part) {
      const Tensor tensor = wanted.fetch(part);
      if (tensor.size() * size_of(wanted.dtype) * wanted.parts != wanted.bytes) {
        fail("{} should be [{}], and is {}", wanted.name, fmt::join(wanted.shape, ", "),
             tensor.describe());
      }
      const bool ready = tensor.dtype == wanted.dtype && tensor.contiguous();
      put(bytes_of(ready ? tensor : converted(tensor, wanted.dtype)));
    }
  }
  out.commit();
  return checksum.value();
}

void write_model_weights(const Path& folder, const std::vector<TensorToWrite>& tensors,
                         int64_t shard_bytes) {
  std::vector<std::vector<TensorToWrite>> shards(1);
  int64_t total = 0;
  for (int64_t filled = 0; const TensorToWrite& tensor : tensors) {
    if (filled > 0 && filled + tensor.bytes > shard_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(tensor);
    filled += tensor.bytes;
    total += tensor.bytes;
  }

  make_folder(folder);
  const bool sharded = shards.size() > 1;
  SortedJson weight_map;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name =
        sharded ? fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size())
                : kWeightsFile;
    write_safetensors(folder / name, shards[i]);
    for (const TensorToWrite& tensor : shards[i]) weight_map[tensor.name] = name;
  }
  if (sharded) {
    const SortedJson index = {{"metadata", {{"total_size", total}}}, {"weight_map", weight_map}};
    write_file(folder / kWeightsIndexFile, index.dump(2) + "\n");
  }
}

std::vector<Path> weights_files_in(const Path& folder) {
  std::set<Path> names;
  std::error_code absent;
  for (const Path& file : fs::directory_iterator(folder, absent)) {
    if (is_weights_file(file.filename())) names.insert(file.filename());
  }
  if (names.contains(kWeightsIndexFile)) {
    for (const auto& entry : read_weights_index(folder / kWeightsIndexFile))
      names.insert(entry.second);
  }
  return {names.begin(), names.end()};
}

}  // namespace weft
