#include "backends/case.h"

#include "backends/devices.h"

#include "core/error.h"

namespace weft::test {

Tensor Case::own(Tensor tensor) { return tensors.emplace_back(std::move(tensor)); }

Tensor Case::random(DType type, int64_t rows, int64_t cols, float stddev) {
  const RandomKey key = RandomKey{tensors.size()}.with(name);
  std::vector<float> values(rows * cols);
  for (size_t i = 0; i < values.size(); ++i) values[i] = stddev * key.normal(i);
  return own(converted(Tensor::borrow(values).reshape(rows, cols), type));
}

Tensor Case::output(DType type, int64_t rows, int64_t cols) {
  const Tensor tensor = Tensor::on_host(type, rows, cols);
  std::memset(tensor.data(), 0xff, tensor.bytes());
  return own(tensor);
}

Tensor Case::integers(const std::vector<int32_t>& values) {
  return own(converted(Tensor::borrow(values), DType::kI32));
}

Tensor Case::floats(const std::vector<float>& values) {
  return own(converted(Tensor::borrow(values), DType::kF32));
}

Tensor Case::random_integers(int64_t count, int32_t least, int32_t most) {
  std::vector<int32_t> values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] =
        least + static_cast<int32_t>(RandomKey{tensors.size()}.bits(i) % (most - least + 1));
  }
  return integers(values);
}

ops::Sequences Case::sequences(const std::vector<int32_t>& lengths) {
  std::vector<int32_t>& starts = starts_.emplace_back(1, 0);
  for (const int32_t length : lengths) starts.push_back(starts.back() + length);
  return {integers(starts), starts};
}

size_t Case::owner_of(const Tensor& view) const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Memory& whole = tensors[i].memory;
    if (!whole.owner_before(view.memory) && !view.memory.owner_before(whole)) return i;
  }
  fail("{} uses a tensor that it doesn't own", name);
}

Tensor Case::view_in(const std::vector<Tensor>& copies, const Tensor& view) const {
  const size_t owner = owner_of(view);
  const Memory& whole = copies[owner].memory;
  Tensor moved = view;
  moved.memory = {whole, whole.get() + (view.memory.get() - tensors[owner].memory.get())};
  return moved;
}

std::vector<Tensor> Case::run_on(Backend& backend) const {
  std::vector<Tensor> copies;
  copies.reserve(tensors.size());
  for (const Tensor& tensor : tensors) copies.push_back(backend.to_device(tensor));
  const std::function<void()> work = backend.repeatable([&] {
    for (ops::Op op : ops) {
      for (const ops::Argument& argument : ops::signature_of(op).arguments) {
        if (*argument.tensor) *argument.tensor = view_in(copies, *argument.tensor);
      }
      backend.run(op);
    }
  });
  work();
  if (is_replayed && backend.info().replays) {
    for (size_t i = 0; i < copies.size(); ++i) backend.upload(tensors[i], copies[i]);
    work();
  }
  for (Tensor& copy : copies) copy = backend.to_host(copy);
  return copies;
}

ops::Activation activation_over(Case& c, ops::Nonlinearity kind, const Tensor& both,
                                int64_t parts) {
  const int64_t width = both.cols / parts;
  return {kind, both,
          ops::result_replaces_up(kind, parts == 2) ? both.slice_cols(width, width)
                                                    : c.output(both.rows, width)};
}

ops::ActivationBackward activation_backward(Case& c, ops::Nonlinearity kind, const Tensor& grad_out,
                                            int64_t parts, float stddev) {
  const Tensor saved = c.random(grad_out.rows, parts * grad_out.cols, stddev);
  ops::ActivationBackward op{kind, saved, grad_out, saved};
  if (op.has_result()) {
    open_device("reference")->run(activation_over(c, kind, saved, parts));
  } else {
    op.out = grad_out;
  }
  return op;
}

}  // namespace weft::test
