#pragma once

// The files of one checkpoint, in the format of docs/checkpoints.md.

#include "core/error.h"
#include "core/json.h"
#include "weights/parameter.h"

namespace weft {

constexpr int kCheckpointVersion = 3;
constexpr char kManifestFile[] = "checkpoint.json";
// A checkpoint's folder for all of the model but its weights: the configuration and the tokenizer.
constexpr char kDescriptionFolder[] = "model";

// A file is missing, or doesn't match its checksum. One that can't be read just now isn't damaged.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

Path shard_path(const Path& checkpoint, int64_t shard, std::string_view extension);
// With a checksum of its own among its fields.
void write_sealed(const Path& path, Json value);

// Both throw DamagedCheckpoint. The first also refuses a later release's version.
Json read_manifest(const Path& checkpoint);
void verify_shard(const Path& checkpoint, int64_t shard);

// kMasterWeights or a moment, in fp32, for the trained weights that have it.
RegionSource read_checkpoint(const Path& checkpoint, std::string_view kind);

}  // namespace weft
