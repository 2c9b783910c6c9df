#include "model/pipeline_stages.h"

#include <algorithm>

namespace weft {

std::vector<int64_t> chunk_bounds(const ModelConfig& config, const Layout& layout) {
  const int chunks = layout.chunks();
  const int64_t layers = std::ssize(config.layers);
  const bool counts_layers = layout.even != 0;
  // A layer goes to the chunk in which its middle falls.
  std::vector<double> middles;
  double work = 0;
  for (const LayerSpec& layer : config.layers) {
    const double own = counts_layers ? 1 : layer.description().matmul_weights;
    middles.push_back(work + own / 2);
    work += own;
  }
  if (!counts_layers) work += static_cast<double>(config.vocab * config.width);

  std::vector<int64_t> bounds = {0};
  for (int i = 1; i < chunks; ++i) {
    const int64_t before = std::ranges::upper_bound(middles, work * i / chunks) - middles.begin();
    bounds.push_back(std::clamp(before, bounds.back() + 1, layers - (chunks - i)));
  }
  bounds.push_back(layers);
  return bounds;
}

}  // namespace weft
