// The operations that take each element by itself: sums, gates and soft caps.
#include "functions.h"
#include "ops.h"

namespace vlm {
namespace {

constexpr Int kTaskFloats = 8192;

// Fills the output with combine(x, y). A missing `y` reads as zeros.
void each_vector(const Elementwise& op, Worker& worker, auto combine) {
  const Int pieces = ceil_div(op.width, kTaskFloats);
  worker.share(op.rows * pieces, ceil_div(kTaskFloats, std::max<Int>(1, op.width)), [&](Int task) {
    const Int row = task / pieces, first = task % pieces * kTaskFloats, end = std::min(op.width, first + kTaskFloats);
    const float *x = op.x + row * op.x_stride, *y = op.y ? op.y + row * op.y_stride : nullptr;
    float* out = op.out + row * op.width;
    const bool varies = op.y_width > 1;
    const Vec constant = y ? splat(*y) : Vec{};
    for (Int i = first; i < end; i += kLanes)
      store(out + i, combine(load(x + i, end - i), varies ? load(y + i, end - i) : constant), end - i);
  });
}

}  // namespace

void run(const Elementwise& op, Worker& worker) {
  const float factor = op.factor;
  switch (op.function) {
    case Function::add: return each_vector(op, worker, [=](Vec x, Vec y) { return (x + y) * factor; });
    case Function::gate: return each_vector(op, worker, [&](Vec x, Vec y) { return x * activate(y, op.activation); });
    case Function::soft_cap: return each_vector(op, worker, [=](Vec x, Vec) { return tanh(x / factor) * factor; });
  }
}

}  // namespace vlm
