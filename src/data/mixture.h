#pragma once

// Several sources as one dataset, each with its share of the rows.

#include <functional>
#include <memory>

#include "data/options.h"
#include "data/sampler.h"

namespace weft {

// Parses PLACE[::KEY=VALUE,...], and lists no files. Any settings make it part of a mixture.
DataSource parse_source(const std::string& text);

// Which row of which source stands at each place. With weights, the sources share out as many rows
// as they have together, so some repeat and others give a random part.
class Mixture {
 public:
  // Each of `parts` spans its own rows.
  Mixture(const std::vector<DataPart>& parts, const DataOptions& options, bool is_weighted);

  // Where each lies in the mixture.
  const std::vector<DataPart>& parts() const { return parts_; }
  int64_t rows() const { return parts_.back().end; }
  std::pair<size_t, int64_t> source_and_row(int64_t place) const;

 private:
  std::vector<DataPart> parts_;
  std::vector<Sampler> orders_;
};

// Joins the rows that `rows_of` makes of each part. Data that is no mixture is returned as it is.
std::unique_ptr<Dataset> mix(
    const std::vector<DataPart>& parts, const DataOptions& options, bool is_weighted,
    const std::function<std::unique_ptr<Dataset>(const DataPart&)>& rows_of);

}  // namespace weft
