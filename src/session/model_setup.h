#pragma once

// From a job's options to a model on its device, for training, evaluation or generation.

#include "pretrained/model_files.h"
#include "session/worker.h"
#include "train/memory_plan.h"

namespace weft {

ModelFiles open_model(const ModelOptions& options);
// The same, but with no regard to the options for its tokenizer.
ModelFiles open_files(const ModelOptions& options, Need need);

// What the options leave open gets the value that suits plenty of short examples. This also gives
// `files` the adapter that --lora asks for.
TrainerSettings trainer_settings(const JobConfig& config, ModelFiles& files, DType precision);

// Tells `config.data` what it needs to know of the model, the objective and the seed.
void fit_data_to(const ModelFiles& files, JobConfig& config);

// Values for DataOptions::clock: a given time, and rank 0's present one. Every rank asks for that.
std::string clock_at(std::time_t time);
std::string shared_clock(Communicator& world);

// The weights in the model's files, which stay mapped while the result lives. There are none under
// --from-scratch.
RegionSource stored_weights(const ModelOptions& options, const ModelFiles& files);
// Gives each weight its stored value, or a random one where it has none.
void load_weights(Model& model, const RegionSource& stored, const ModelOptions& options);

}  // namespace weft
