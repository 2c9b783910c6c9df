#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "weights/packed_matrix.h"

namespace weft {

// A rectangle of a named tensor of the whole model. Matrices are [outputs, inputs].
struct Region {
  std::string name;
  int64_t row = 0, col = 0;
  int64_t rows = 0, cols = 0;

  int64_t size() const { return rows * cols; }
};

// Tensors held in any number of pieces, from which any rectangle can be read. Loading a shard from
// a model's files, resuming under another layout and joining shards for export are all this.
class RegionSource {
 public:
  // `fetch` gives the region's values on the host. Regions of one name don't overlap.
  void add(Region region, std::function<Tensor()> fetch);
  // For values that take work to get. `fetch` gives just the part that is being read.
  void add_in_parts(Region region, std::function<Tensor(const Region& part)> fetch);
  // For a whole matrix that is quantized, which takes the place of any that has its name.
  void add_packed(const Region& whole, const Packing& packing, const FetchPacked& fetch);
  // Its tensors take the place of any that have their names.
  void add_all(const RegionSource& other);
  void remove(const std::string& name) { held_.erase(name); }
  bool has(const std::string& name) const { return held_.contains(name); }
  std::vector<std::string> names() const;
  DType dtype_of(const std::string& name) const;
  int64_t rows_of(const std::string& name) const;

  bool is_packed(const std::string& name) const { return has(name) && held_.at(name)[0].packed; }
  Packing packing_of(const std::string& name) const { return held_.at(name)[0].packing; }
  std::shared_ptr<const PackedMatrix> packed(const std::string& name) const;

  // Contiguous, and perhaps a view of what `fetch` gave. Fails unless all of it is held.
  Tensor read(const Region& wanted, DType dtype) const;

 private:
  struct Held {
    Region region;
    std::function<Tensor(const Region& part)> fetch;
    Packing packing;
    FetchPacked packed;
  };
  std::map<std::string, std::vector<Held>> held_;
};

}  // namespace weft
