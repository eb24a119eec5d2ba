// LayerNorm and RMSNorm.
#include <cmath>

#include "ops.h"

namespace vlm {
namespace {

// The mean of term(x), where term(padding) is zero. With a single sum, each addition would wait for the last.
VLM_INLINE float average(const float* x, Int width, float padding, auto term) {
  Vec sums[4] = {};
  Int i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes)
    VLM_UNROLL for (int v = 0; v < 4; ++v) sums[v] += term(load(x + i + v * kLanes));
  for (; i < width; i += kLanes) sums[0] += term(load(x + i, width - i, padding));
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3])) / width;
}

void normalize(const Norm& op, const float* x, float* out) {
  const Int width = op.width;
  const float *scale = op.scale, *shift = op.shift;
  const float mean = shift ? average(x, width, 0, [](Vec v) { return v; }) : 0;
  const float variance = average(x, width, mean, [&](Vec v) { return (v - mean) * (v - mean); });
  const float factor = 1 / std::sqrt(variance + float(op.eps));

  const auto emit = [&](Int i, Int available) {
    prefetch(x + width + i);
    const Vec y = (load(x + i, available) - mean) * factor, gain = scale ? load(scale + i, available) : splat(1);
    store(out + i, shift ? fma(y, gain, load(shift + i, available)) : y * gain, available);
  };
  Int i = 0;
  for (; i + kLanes <= width; i += kLanes) emit(i, kLanes);
  if (i < width) emit(i, width - i);
}

}  // namespace

void run(const Norm& op, Worker& worker) {
  worker.share(op.rows, 8, [&](Int row) { normalize(op, op.x + row * op.width, op.out + row * op.width); });
}

void run(const NormHeads& op, Worker& worker) {
  worker.share(op.tokens, 8, [&](Int token) {
    float* x = op.qkv + token * (op.query_heads + 2 * op.kv_heads) * op.head_size;
    const Int scaled = op.query_heads + op.kv_heads;
    for (Int head = 0; head < scaled + op.norms_values * op.kv_heads; ++head, x += op.head_size) {
      const float* scale = head < op.query_heads ? op.query_scale : head < scaled ? op.key_scale : nullptr;
      normalize({Kind::norm, x, 1, op.head_size, scale, nullptr, op.eps, x}, x, x);
    }
  });
}

}  // namespace vlm
