#include "backends/cpu/overrides.h"

namespace weft::cpu {
namespace {

// One block of an 8-bit moment, in fp32.
class DecodedBlock {
 public:
  DecodedBlock(const ops::AdamW8::Moment& moment, int64_t block, int64_t count)
      : book_(ops::records_in<ops::Codebook>(moment.book)),
        codes_(moment.codes.data<uint8_t>() + block * ops::Codebook::kBlock),
        scale_(moment.scales.data<float>() + block),
        count_(count) {
    const float scale = *scale_;
    for (int64_t i = 0; i < count; ++i) values_[i] = book_->decode(codes_[i], scale);
  }

  float* values() { return values_; }
  void store() const { *scale_ = book_->encode_block(values_, count_, codes_); }

 private:
  const ops::Codebook* book_;
  uint8_t* codes_;
  float* scale_;
  int64_t count_;
  float values_[ops::Codebook::kBlock];
};

}  // namespace

void execute(const ops::AdamW& op) {
  parallel_for(op.master.cols, 1 << 16, [&](int64_t begin, int64_t end) {
    float* master = op.master.data<float>() + begin;
    vectors().adamw(op.rule, op.grad.data<float>() + begin, master, op.mean.data<float>() + begin,
                    op.variance.data<float>() + begin, end - begin);
    if (op.compute_weights)
      vectors().to_bf16(master, op.compute_weights.data<BFloat16>() + begin, end - begin);
  });
}

void execute(const ops::AdamW8& op) {
  parallel_for(op.mean.scales.cols, 64, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t first = block * ops::Codebook::kBlock;
      const int64_t count = std::min(ops::Codebook::kBlock, op.master.cols - first);
      DecodedBlock mean(op.mean, block, count), variance(op.variance, block, count);
      float* master = op.master.data<float>() + first;
      vectors().adamw(op.rule, op.grad.data<float>() + first, master, mean.values(),
                      variance.values(), count);
      if (op.compute_weights)
        vectors().to_bf16(master, op.compute_weights.data<BFloat16>() + first, count);
      mean.store();
      variance.store();
    }
  });
}

}  // namespace weft::cpu
