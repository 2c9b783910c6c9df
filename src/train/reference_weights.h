#pragma once

#include "model/model.h"

namespace weft {

// A copy of the values that training changes, so that a model can act as its own reference. Under
// LoRA that is only the adapters.
class ReferenceWeights {
 public:
  explicit ReferenceWeights(Model& model);

  // Takes the model as it is now for the reference.
  void keep();
  // Exchanges the model's values with the copy. A second call undoes that. Every rank calls it.
  void swap();

 private:
  Model& model_;
  std::vector<std::pair<Bucket*, Tensor>> copies_;  // Of this rank's shards.
  Tensor spare_;
};

}  // namespace weft
