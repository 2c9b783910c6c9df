#pragma once

// Batched matmuls (GEMM), C = alpha * op(A) * op(B) + beta * C, on any of weft's devices. Failures
// throw a std::runtime_error. docs/gemm.md defines the arithmetic.

#include <complex>
#include <concepts>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace weft::blas {

// Storage only: the bits are those of any other library's type of the same name.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T, class... Choices>
concept OneOf = (std::same_as<T, Choices> || ...);

// The type of A and B, and that of C.
template <class In, class Out>
concept GemmTypes =
    (OneOf<In, int8_t> && OneOf<Out, int32_t, float>) ||
    (OneOf<In, Half, BFloat16> && OneOf<Out, In, float>) ||
    (OneOf<In, float, double, std::complex<float>, std::complex<double>> && OneOf<Out, In>);

// A device with one queue, for one thread at a time. Work runs in order, perhaps after the call
// that gave it has returned.
class Device {
 public:
  // "auto", "cpu", "cuda" or "sycl", with an optional ":N".
  explicit Device(std::string_view name = "auto");
  ~Device();

  // Uninitialised device memory, which must be released before the device is destroyed.
  template <class T>
  std::shared_ptr<T> allocate(int64_t count) {
    return std::static_pointer_cast<T>(allocate_bytes(count, sizeof(T)));
  }
  void upload(const void* host, void* device, int64_t bytes);
  void download(const void* device, void* host, int64_t bytes);  // Waits for the queue.
  void finish();

  struct State;
  State& state() { return *state_; }

 private:
  std::shared_ptr<void> allocate_bytes(int64_t count, int64_t each);
  std::unique_ptr<State> state_;
};

enum class Layout : uint8_t { kRowMajor, kColumnMajor };
enum class Transpose : uint8_t { kNone, kTranspose, kConjugate };

// op(A) is m × k, op(B) is k × n and C is m × n. Leading dimensions and strides count elements.
struct Product {
  Layout layout = Layout::kRowMajor;
  Transpose transa = Transpose::kNone, transb = Transpose::kNone;
  int64_t m = 0, n = 0, k = 0;
  int64_t lda = 0, ldb = 0, ldc = 0;
  std::complex<double> alpha = 1, beta = 0;  // Rounded to float, unless the matrices are double.
};

// Matrix i of A starts at a + i * stride_a, and so on.
template <class In, class Out>
struct Strided {
  const In* a = nullptr;
  const In* b = nullptr;
  Out* c = nullptr;
  int64_t stride_a = 0, stride_b = 0, stride_c = 0;
  int64_t batch_size = 1;
};

// Products of one shape. The three lists are equally long, lie on the host, and point to the
// device.
template <class In, class Out>
struct Group {
  Product product;
  std::span<const In* const> a, b;
  std::span<Out* const> c;
};

// The exported templates have no `requires` clause, since compilers differ in how they mangle one.
namespace detail {
template <class In, class Out>
void gemm_batch(Device& device, const Product& product, const Strided<In, Out>& matrices);
template <class In, class Out>
void gemm_batch(Device& device, std::span<const Group<In, Out>> groups);
}  // namespace detail

template <class In, class Out>
  requires GemmTypes<In, Out>
void gemm_batch(Device& device, const Product& product, const Strided<In, Out>& matrices) {
  detail::gemm_batch(device, product, matrices);
}

template <class In, class Out>
  requires GemmTypes<In, Out>
void gemm_batch(Device& device, std::span<const Group<In, Out>> groups) {
  detail::gemm_batch(device, groups);
}

}  // namespace weft::blas
