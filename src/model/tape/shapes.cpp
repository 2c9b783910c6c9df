#include "model/tape/shapes.h"

namespace weft {

std::vector<Var> split_columns(const Var& x, std::span<const int64_t> widths) {
  // x's gradient, once any part has asked for room in it.
  const auto whole = std::make_shared<Tensor>();
  const auto part = [&](int64_t first, int64_t count) {
    const auto room = [whole, to_x = x.gradient(), first, count] {
      if (!*whole) *whole = to_x->room();
      return whole->slice_cols(first, count);
    };
    Var y = x.with(x.value().slice_cols(first, count));
    y.gradient()->set_room(room);
    y.on_backward(Saves::kNothing, [room, rows = x.rows()](const Gradient& grad) {
      const Tensor place = room();
      if (grad.values.memory != place.memory) rows.run(ops::Copy{grad.values, place});
    });
    return y;
  };
  x.pass().tape.record(Saves::kValues,
                       [whole, to_x = x.gradient()] { to_x->add({std::exchange(*whole, {})}); });
  std::vector<Var> parts;
  int64_t first = 0;
  for (const int64_t width : widths)
    parts.push_back(part(std::exchange(first, first + width), width));
  parts.push_back(part(first, x.cols() - first));
  return parts;
}

Var columns(const Var& x, int64_t first, int64_t count) {
  if (count == x.cols()) return x;
  Var y = x.with(x.value().slice_cols(first, count));
  y.on_backward(Saves::kValues,
                [=, rows = x.rows(), width = x.cols(), to_x = x.gradient()](const Gradient& grad) {
                  Tensor whole = rows.matrix(width);
                  rows.run(ops::Fill{whole});
                  rows.run(ops::Copy{grad.values, whole.slice_cols(first, count)});
                  to_x->add({std::move(whole)});
                });
  return y;
}

Var concatenate(const Var& left, const Var& right) {
  const Rows& rows = left.rows();
  Var y = left.with(rows.matrix(left.cols() + right.cols()));
  rows.run(ops::Copy{left.value(), y.value().slice_cols(0, left.cols())});
  rows.run(ops::Copy{right.value(), y.value().slice_cols(left.cols(), right.cols())});
  y.on_backward(Saves::kValues, [rows, slots = std::array{left.gradient(), right.gradient()}](
                                    const Gradient& grad) {
    int64_t first = 0;
    for (const Slot& slot : slots) {
      Tensor part = slot->room();
      rows.run(ops::Copy{grad.values.slice_cols(first, part.cols), part});
      first += part.cols;
      slot->add({std::move(part)});
    }
  });
  return y;
}

Var contiguous(const Var& x) {
  if (!x.is_column_slice()) return x;
  Var y = x.with(x.rows().copy_of(x.value(), x.value().dtype));
  y.on_backward(Saves::kValues,
                [to_x = x.gradient()](Gradient grad) { to_x->add(std::move(grad)); });
  return y;
}

Var reshape(const Var& x, int64_t cols) {
  const Var whole = contiguous(x);
  const Rows& from = x.rows();
  const Rows to = from.resized(from.count * x.cols() / cols, from.capacity * x.cols() / cols);
  Var y(x.pass(), to, whole.value().reshape(to.count, cols));
  y.on_backward(Saves::kValues,
                [count = from.count, width = x.cols(), to_x = whole.gradient()](Gradient grad) {
                  to_x->add({.values = std::exchange(grad.values, {}).reshape(count, width),
                             .is_shared = grad.is_shared});
                });
  return y;
}

Var repeat_rows(const Var& x, int64_t times) {
  const Rows& rows = x.rows();
  Var y(x.pass(), rows.times(times), rows.times(times).matrix(x.cols()));
  rows.run(ops::RepeatRows{x.value(), y.value()});
  y.on_backward(Saves::kValues, [rows, to_x = x.gradient()](const Gradient& grad) {
    Tensor sums = rows.matrix(grad.values.cols);
    rows.run(ops::Combine{.in = grad.values, .out = sums});
    to_x->add({std::move(sums)});
  });
  return y;
}

}  // namespace weft
