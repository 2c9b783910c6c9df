#include "weights/regions.h"

#include <algorithm>

#include "core/error.h"

namespace weft {
namespace {

Region overlap(const Region& a, const Region& b) {
  Region both{a.name, std::max(a.row, b.row), std::max(a.col, b.col)};
  both.rows = std::max<int64_t>(0, std::min(a.row + a.rows, b.row + b.rows) - both.row);
  both.cols = std::max<int64_t>(0, std::min(a.col + a.cols, b.col + b.cols) - both.col);
  return both;
}

Tensor part_of(const Tensor& values, const Region& whole, const Region& part) {
  return values.slice_rows(part.row - whole.row, part.rows)
      .slice_cols(part.col - whole.col, part.cols);
}

}  // namespace

void RegionSource::add(Region region, std::function<Tensor()> fetch) {
  auto fetch_part = [region, fetch = std::move(fetch)](const Region& part) {
    return part_of(fetch(), region, part);
  };
  add_in_parts(std::move(region), std::move(fetch_part));
}

void RegionSource::add_in_parts(Region region, std::function<Tensor(const Region& part)> fetch) {
  std::vector<Held>& pieces = held_[region.name];
  pieces.push_back({std::move(region), std::move(fetch)});
}

void RegionSource::add_packed(const Region& whole, const Packing& packing,
                              const FetchPacked& fetch) {
  const auto fetch_part = [fetch](const Region& part) {
    return fetch()->values(part.row, part.col, part.rows, part.cols);
  };
  held_[whole.name] = {{whole, fetch_part, packing, fetch}};
}

std::shared_ptr<const PackedMatrix> RegionSource::packed(const std::string& name) const {
  if (!is_packed(name)) fail("the stored weights don't have `{}` quantized.", name);
  return held_.at(name)[0].packed();
}

void RegionSource::add_all(const RegionSource& other) {
  for (const auto& [name, pieces] : other.held_) held_[name] = pieces;
}

std::vector<std::string> RegionSource::names() const {
  std::vector<std::string> all;
  all.reserve(held_.size());
  for (const auto& [name, pieces] : held_) all.push_back(name);
  return all;
}

DType RegionSource::dtype_of(const std::string& name) const {
  const Held& held = held_.at(name).front();
  if (held.packed) return DType::kF32;
  return held.fetch({name, held.region.row, held.region.col, 1, 1}).dtype;
}

int64_t RegionSource::rows_of(const std::string& name) const {
  int64_t rows = 0;
  for (const Held& held : held_.at(name)) rows = std::max(rows, held.region.row + held.region.rows);
  return rows;
}

Tensor RegionSource::read(const Region& wanted, DType dtype) const {
  if (!has(wanted.name)) refuse("the stored weights have no `{}`.", wanted.name);
  Tensor result;
  int64_t covered = 0;
  for (const Held& held : held_.at(wanted.name)) {
    const Region shared = overlap(wanted, held.region);
    if (shared.size() == 0) continue;
    Tensor values = held.fetch(shared);
    const bool aligned = reinterpret_cast<uintptr_t>(values.data()) % size_of(values.dtype) == 0;
    if (shared.size() == wanted.size() && values.dtype == dtype && values.contiguous() && aligned) {
      return values;
    }
    if (!result) result = Tensor::on_host(dtype, wanted.rows, wanted.cols);
    convert_on_host(values, part_of(result, wanted, shared));
    covered += shared.size();
  }
  if (covered != wanted.size()) {
    refuse("the stored weights hold {} of the {} values of `{}` that this model needs.", covered,
           wanted.size(), wanted.name);
  }
  return result;
}

}  // namespace weft
