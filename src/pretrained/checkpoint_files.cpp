#include "pretrained/checkpoint_files.h"

#include <nlohmann/json.hpp>

#include "formats/checksum.h"
#include "formats/safetensors.h"
#include "weights/moments.h"

namespace weft {
namespace {

std::string seal_of(const Json& value) {
  Checksum sum;
  sum.add(to_json_line(value));
  return hex(sum.value());
}

[[noreturn]] void report_damage(const Path& file, std::string_view how) {
  throw DamagedCheckpoint(fmt::format("{} {}.", file.string(), how));
}

void require_present(const Path& file) {
  if (!std::filesystem::exists(file)) report_damage(file, "is missing");
}

Json read_sealed(const Path& path) {
  require_present(path);
  const MappedFile file(path);
  Json value = Json::parse(file.bytes(), nullptr, false);
  if (!value.is_object()) report_damage(path, "doesn't hold a JSON object");
  const Json stated = value["checksum"];
  value.erase("checksum");
  if (stated != seal_of(value)) report_damage(path, "doesn't match its checksum");
  return value;
}

}  // namespace

Path shard_path(const Path& checkpoint, int64_t shard, std::string_view extension) {
  return checkpoint / fmt::format("shard-{:05}.{}", shard, extension);
}

void write_sealed(const Path& path, Json value) {
  value["checksum"] = seal_of(value);
  write_file(path, to_json_line(value) + "\n");
}

Json read_manifest(const Path& checkpoint) {
  Json manifest = read_sealed(checkpoint / kManifestFile);
  if (!manifest["version"].is_number_unsigned() || manifest["version"] > kCheckpointVersion) {
    refuse("{} is of format version {}, and this weft reads up to version {}. Use a newer weft.",
           checkpoint.string(), to_json_line(manifest["version"]), kCheckpointVersion);
  }
  return manifest;
}

void verify_shard(const Path& checkpoint, int64_t shard) {
  const Path data = shard_path(checkpoint, shard, "safetensors");
  const Json stated = read_sealed(shard_path(checkpoint, shard, "json"))["data_checksum"];
  require_present(data);
  if (stated != hex(checksum_file(data))) report_damage(data, "doesn't match its checksum");
}

RegionSource read_checkpoint(const Path& checkpoint, std::string_view kind) {
  const int64_t shards = read_manifest(checkpoint)["shards"];
  RegionSource source;
  for (int64_t i = 0; i < shards; ++i) {
    const TensorMap stored = read_safetensors(shard_path(checkpoint, i, "safetensors"));
    const Json index = read_sealed(shard_path(checkpoint, i, "json"));
    for (const Json& entry : index["regions"]) {
      const Region region{entry["name"], entry["row"], entry["col"], entry["rows"], entry["cols"]};
      const std::string name = fmt::format("{}.{}", entry["bucket"].get<int64_t>(), kind);
      const int64_t offset = entry["offset"];
      if (stored.contains(name)) {
        const Tensor values = stored.at(name)
                                  .tensor()
                                  .slice_cols(offset, region.size())
                                  .reshape(region.rows, region.cols);
        source.add(region, [values] { return released_after_use(values); });
      } else if (stored.contains(codes_of(name))) {
        const Tensor codes = stored.at(codes_of(name)).tensor();
        const Tensor scales = stored.at(scales_for(name)).tensor();
        if (offset < 0 ||
            offset + region.size() > std::min(codes.bytes(), scales.size() * ops::Codebook::kBlock))
          report_damage(shard_path(checkpoint, i, "json"), "places a weight outside its buffer");
        source.add_in_parts(region, [=, &book = codebook_of(kind)](const Region& part) {
          const int64_t first = offset + (part.row - region.row) * region.cols;
          return book.decode_run(codes, scales, first, part.rows * region.cols)
              .reshape(part.rows, region.cols)
              .slice_cols(part.col - region.col, part.cols);
        });
      }
    }
  }
  return source;
}

}  // namespace weft
