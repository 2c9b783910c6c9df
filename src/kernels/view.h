#pragma once

// How a kernel sees a Tensor. A view owns nothing, so it can be copied to a device. The view of an
// absent tensor is false.

#include "core/tensor.h"

// Marks a function or a lambda that runs on the device.
#ifdef __CUDACC__
#define WEFT_DEVICE __device__
#else
#define WEFT_DEVICE
#endif

namespace weft::kernels {

// A pack: N neighbouring values of a row, in registers.
template <int N>
struct Floats {
  float values[N];

  WEFT_SCALAR float& operator[](int i) { return values[i]; }
  WEFT_SCALAR float operator[](int i) const { return values[i]; }
  WEFT_SCALAR Floats& operator+=(const Floats& other) {
    for (int i = 0; i < N; ++i) values[i] += other[i];
    return *this;
  }
  WEFT_SCALAR Floats& operator+=(float term) {
    for (int i = 0; i < N; ++i) values[i] += term;
    return *this;
  }
  WEFT_SCALAR Floats operator*(const Floats& other) const {
    Floats result;
    for (int i = 0; i < N; ++i) result[i] = values[i] * other[i];
    return result;
  }
  WEFT_SCALAR Floats operator*(float factor) const {
    Floats result;
    for (int i = 0; i < N; ++i) result[i] = values[i] * factor;
    return result;
  }
  WEFT_SCALAR float sum() const {
    float total = values[0];
    for (int i = 1; i < N; ++i) total += values[i];
    return total;
  }
};

// Of a tensor whose type the operation fixes, such as int32 indices.
template <class T>
class TypedView {
 public:
  TypedView(const Tensor& tensor)
      : data_(tensor ? tensor.data<T>() : nullptr), stride_(tensor.stride) {}

  WEFT_SCALAR explicit operator bool() const { return data_ != nullptr; }
  WEFT_SCALAR T& operator()(int64_t row, int64_t col) const { return data_[row * stride_ + col]; }
  // In a contiguous tensor, counting row after row.
  WEFT_SCALAR T& operator[](int64_t index) const { return data_[index]; }

 private:
  T* data_;
  int64_t stride_;
};

// Of an fp32 or a bf16 tensor, read and written as floats. All threads take the same side of the
// branch on its type, so that costs little, and a kernel is compiled once for both.
class View {
 public:
  View(const Tensor& tensor)
      : data_(tensor ? tensor.data() : nullptr),
        stride_(tensor.stride),
        is_bf16_(tensor.dtype == DType::kBF16) {
    if (!is_bf16_ && tensor.dtype != DType::kF32) fail_unsupported(tensor.dtype);
  }

  WEFT_SCALAR explicit operator bool() const { return data_ != nullptr; }
  WEFT_SCALAR float operator()(int64_t row, int64_t col) const {
    return is_bf16_ ? static_cast<float>(*at<BFloat16>(row, col)) : *at<float>(row, col);
  }
  WEFT_SCALAR void put(int64_t row, int64_t col, float value) const {
    if (is_bf16_) {
      at<BFloat16>(row, col)->bits = BFloat16::bits_of(value);
    } else {
      *at<float>(row, col) = value;
    }
  }

 protected:
  WEFT_SCALAR bool is_bf16() const { return is_bf16_; }
  template <class T>
  WEFT_SCALAR T* at(int64_t row, int64_t col) const {
    return static_cast<T*>(data_) + row * stride_ + col;
  }

 private:
  void* data_;
  int64_t stride_;
  bool is_bf16_;
};

// N values as they lie in memory, aligned so that they move in 16-byte accesses.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packed {
  T values[N];
};

// Whether every row of the tensor is made of whole, aligned packs of `width` values.
inline bool is_packable(const Tensor& tensor, int64_t width) {
  return reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0 && tensor.cols % width == 0 &&
         tensor.stride % width == 0;
}

// Reads and writes a pack at a time. `col` is a multiple of N.
template <int N>
class PackedView : private View {
 public:
  static constexpr int kWidth = N;
  using Pack = Floats<N>;

  using View::View;
  using View::operator bool;

  WEFT_SCALAR Pack load(int64_t row, int64_t col) const {
    Pack pack;
    if (is_bf16()) {
      const auto stored = pack_at<BFloat16>(row, col);
      for (int i = 0; i < N; ++i) pack[i] = stored.values[i];
    } else {
      const auto stored = pack_at<float>(row, col);
      for (int i = 0; i < N; ++i) pack[i] = stored.values[i];
    }
    return pack;
  }
  WEFT_SCALAR void store(int64_t row, int64_t col, const Pack& pack) const {
    if (is_bf16()) {
      Packed<BFloat16, N> stored;
      for (int i = 0; i < N; ++i) stored.values[i].bits = BFloat16::bits_of(pack[i]);
      pack_at<BFloat16>(row, col) = stored;
    } else {
      Packed<float, N> stored;
      for (int i = 0; i < N; ++i) stored.values[i] = pack[i];
      pack_at<float>(row, col) = stored;
    }
  }

 private:
  template <class T>
  WEFT_SCALAR Packed<T, N>& pack_at(int64_t row, int64_t col) const {
    return *reinterpret_cast<Packed<T, N>*>(at<T>(row, col));
  }
};

}  // namespace weft::kernels
