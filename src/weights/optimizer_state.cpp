// Allocating and loading the optimizer's moments.

#include <cstring>

#include "weights/weights.h"

namespace weft {
namespace {

// A span's fp32 values on the host, with zeros as padding.
Tensor read_span(const Bucket& bucket, const Bucket::Span& span, const RegionSource& source) {
  Tensor values = Tensor::on_host(DType::kF32, 1, span.size);
  std::memset(values.data(), 0, values.bytes());
  for (const Bucket::Owned& owned : bucket.owned(span))
    convert_on_host(source.read(owned.region, DType::kF32), owned.of(values));
  return values;
}

}  // namespace

void Weights::declare_moments(const std::function<Moments(const Parameter&)>& moments_of) {
  for (Bucket& bucket : buckets_) {
    if (bucket.frozen) continue;
    for (Bucket::Member& member : bucket.members) member.moments = moments_of(*member.parameter);
    std::map<Moments, int64_t> counts;
    for (const Bucket::Span& span : bucket.spans()) counts[span.moments] = span.slot + span.size;
    for (const auto& [moments, count] : counts) {
      for (const auto& [name, dtype, values_each] : tensors_of(moments)) {
        if (bucket.state.contains(name)) continue;
        Tensor& state = bucket.state[name];
        state = zeros(DType::kF32, ceil_div(count, values_each), bucket.homes.pins_state);
        state.dtype = dtype;
      }
    }
  }
}

void Weights::load_moment(const RegionSource& source, const std::string& name) {
  for (const Bucket& bucket : buckets_) {
    for (const Bucket::Span& span : bucket.spans()) {
      const Bucket::State state = bucket.state_of(span);
      if (state.contains(name)) backend_.upload(read_span(bucket, span, source), state.at(name));
      if (!state.contains(codes_of(name))) continue;
      const Tensor &to_codes = state.at(codes_of(name)), &to_scales = state.at(scales_for(name));
      const Tensor codes = Tensor::on_host(to_codes.dtype, 1, to_codes.cols);
      const Tensor scales = Tensor::on_host(to_scales.dtype, 1, to_scales.cols);
      codebook_of(name).encode_all(read_span(bucket, span, source), codes, scales);
      backend_.upload(codes, to_codes);
      backend_.upload(scales, to_scales);
    }
  }
}

}  // namespace weft
