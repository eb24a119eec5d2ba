// LayerNorm and RMSNorm.
#include <cmath>

#include "ops.h"

namespace vlm {
namespace {

void normalize(const Norm& op, const float* x, float* out) {
  const Int width = op.width;
  float mean = 0;
  if (op.shift) {
    Vec total{};
    for (Int i = 0; i < width; i += kLanes) total += load(x + i, width - i);
    mean = sum(total) / width;
  }

  Vec squares{};
  for (Int i = 0; i < width; i += kLanes) {
    const Vec centred = load(x + i, width - i, mean) - mean;
    squares = fma(centred, centred, squares);
  }
  const float factor = 1 / std::sqrt(sum(squares) / width + float(op.eps));

  for (Int i = 0; i < width; i += kLanes) {
    const Vec y = (load(x + i, width - i) - mean) * factor * load(op.scale + i, width - i);
    store(out + i, op.shift ? y + load(op.shift + i, width - i) : y, width - i);
  }
}

}  // namespace

void run(const Norm& op, Worker& worker) {
  worker.share(op.rows, 8, [&](Int row) { normalize(op, op.x + row * op.width, op.out + row * op.width); });
}

}  // namespace vlm
