#include "backends/trace/compare.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>

#include "backends/trace/trace.h"
#include "core/error.h"
#include "core/units.h"
#include "formats/npy.h"

namespace weft::trace {
namespace {

struct Listing {
  Path folder;
  std::vector<std::string> names;
  bool has_bf16 = false;

  Path file(const std::string& name) const { return folder / (name + ".npy"); }
};

Listing list(const Path& folder) {
  if (!std::filesystem::is_directory(folder))
    refuse("{} is not a folder. Make one with --dump.", folder.string());
  Listing listing{folder};
  if (std::filesystem::exists(folder / kDumpIndex)) {
    std::istringstream lines(read_file(folder / kDumpIndex, kGiB));
    for (std::string name, type; lines >> name >> type;) {
      listing.names.push_back(name);
      listing.has_bf16 = listing.has_bf16 || type == name_of(DType::kBF16);
    }
  } else {
    for (const Path& path : std::filesystem::recursive_directory_iterator(folder)) {
      if (path.extension() == ".npy")
        listing.names.push_back(path.lexically_relative(folder).replace_extension());
    }
    std::ranges::sort(listing.names);
  }
  if (listing.names.empty())
    refuse("{} holds no tensors. Make a dump with --dump.", folder.string());
  return listing;
}

// Calls visit with a pointer to an aligned copy of the values.
template <class Visitor>
void with_values(const Tensor& tensor, const Visitor& visit) {
  if (tensor.dtype == DType::kI32) return visit(converted(tensor, DType::kI32).data<int32_t>());
  visit(converted(tensor, DType::kF32).data<float>());
}

Difference difference(const std::string& name, const Tensor& a, const Tensor& b, double tolerance) {
  Difference found{name};
  if (a.rows != b.rows || a.cols != b.cols) {
    found.fault = fmt::format("{} against {}", a.describe(), b.describe());
    return found;
  }
  const auto measure = [&](const auto* xs, const auto* ys) {
    double largest = 0;
    int64_t worst = 0;
    for (int64_t i = 0; i < a.size(); ++i) {
      const double x = xs[i], y = ys[i];
      const double gap = x == y ? 0 : std::isnan(x - y) ? HUGE_VAL : std::abs(x - y);
      if (std::isfinite(x + y)) largest = std::max({largest, std::abs(x), std::abs(y)});
      if (gap > found.absolute) std::tie(found.absolute, worst) = std::pair(gap, i);
    }
    found.relative = found.absolute > 0 ? found.absolute / largest : 0;
    if (found.relative <= (a.dtype == DType::kI32 ? 0 : tolerance)) return;
    found.fault = fmt::format("[{}, {}] is {} against {}", worst / a.cols, worst % a.cols,
                              xs[worst], ys[worst]);
  };
  with_values(a, [&](const auto* xs) { with_values(b, [&](const auto* ys) { measure(xs, ys); }); });
  return found;
}

Difference difference(const std::string& name, const Listing& a, const Listing& b,
                      double tolerance) {
  for (const Listing* side : {&a, &b}) {
    if (!std::filesystem::exists(side->file(name)))
      return {.name = name, .fault = "missing from " + side->folder.string()};
  }
  return difference(name, read_npy(a.file(name)), read_npy(b.file(name)), tolerance);
}

}  // namespace

const Difference* Comparison::first_mismatch() const {
  const auto first =
      std::ranges::find_if(tensors, [](const Difference& d) { return !d.fault.empty(); });
  return first == tensors.end() ? nullptr : &*first;
}

Comparison compare_dumps(const Path& a, const Path& b, std::optional<double> tolerance) {
  const Listing first = list(a), second = list(b);
  Comparison result{tolerance.value_or(first.has_bf16 || second.has_bf16 ? 5e-2 : 1e-4)};
  std::set<std::string_view> seen;
  for (const Listing* side : {&first, &second}) {
    for (const std::string& name : side->names) {
      if (seen.insert(name).second)
        result.tensors.push_back(difference(name, first, second, result.tolerance));
    }
  }
  return result;
}

}  // namespace weft::trace
