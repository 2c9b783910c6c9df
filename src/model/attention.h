#pragma once

#include "model/linear.h"

namespace weft {

class Attention {
 public:
  struct Saved {
    Linear::Saved qkv_linear, out_linear;
    Tensor qkv;      // [tokens, q | k | v]
    Tensor rotated;  // [tokens, q | k]: in qkv's place, unless a norm's backward needs that.
    Tensor mixed;    // [tokens, q]
    Tensor lse;      // [tokens, heads]
  };

  // `angles` is ops::Rope's table, which is set before the first step.
  Attention(const Builder& builder, int64_t layer, const Tensor& angles);

  // x: [tokens, width] -> this rank's share of [tokens, width]
  Tensor forward(const Step& step, const Tensor& x, Saved& saved) const;
  Tensor backward(const Step& step, const Gradient& grad, Saved saved) const;

  bool learns_output_bias() const { return out_.learns_bias(); }

 private:
  Tensor queries(const Tensor& qkv) const { return qkv.slice_cols(0, heads_.query_width()); }
  Tensor keys(const Tensor& qkv) const {
    return qkv.slice_cols(heads_.query_width(), heads_.kv_width());
  }
  Tensor values(const Tensor& qkv) const {
    return qkv.slice_cols(qkv.cols - heads_.kv_width(), heads_.kv_width());
  }
  Tensor queries_and_keys(const Tensor& qkv) const {
    return qkv.slice_cols(0, qkv.cols - heads_.kv_width());
  }
  Tensor rotate(const Step& step, const Tensor& qkv) const;
  void rotate_backward(const Step& step, const Tensor& grad_qkv, const Tensor& qkv) const;

  int64_t layer_;
  ops::Heads heads_;  // This rank's.
  float eps_;
  const Tensor& angles_;
  Linear qkv_, out_;
  const Parameter* q_norm_ = nullptr;
  const Parameter* k_norm_ = nullptr;
};

}  // namespace weft
