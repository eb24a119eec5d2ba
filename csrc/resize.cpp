// Cubic resizing for vlm/media/cubic.py, whose NumPy form gives the same bytes. It is a library of its own, since the
// process that prepares images loads no kernels.
#include <cstdint>
#include <cstring>

namespace {

using Pixel = float __attribute__((vector_size(16)));
using Levels = int32_t __attribute__((vector_size(16)));

// What one output row or column is made of.
struct Taps {
  int32_t at[4];
  float weight[4];
};

}  // namespace

// `source` is RGBX, from row `first` of the image. `out` is RGB, and `tall` has room for one row of `source` in floats.
extern "C" __attribute__((visibility("default"))) void vlm_resize_cubic(
    const uint8_t* source, int64_t source_width, int64_t first, const Taps* rows, int64_t height, const Taps* columns,
    int64_t width, float* __restrict tall, uint8_t* __restrict out) {
  const int64_t stride = 4 * source_width;
  for (const Taps* row = rows; row < rows + height; ++row) {
    const uint8_t* from[4];
    for (int t = 0; t < 4; ++t) from[t] = source + (row->at[t] - first) * stride;
    const float* weight = row->weight;
    for (int64_t i = 0; i < stride; ++i)
      tall[i] = from[0][i] * weight[0] + from[1][i] * weight[1] + from[2][i] * weight[2] + from[3][i] * weight[3];
    for (const Taps* column = columns; column < columns + width; ++column) {
      Pixel sum{}, pixel;
      for (int t = 0; t < 4; ++t) {
        std::memcpy(&pixel, tall + 4 * column->at[t], sizeof pixel);
        sum += pixel * column->weight[t];
      }
      sum = sum < 0 ? Pixel{} : sum > 255 ? Pixel{} + 255 : sum;
      const Levels levels = Levels(sum + 0x1p23f);  // rounds to even, and leaves the level in the lowest byte
      for (int channel = 0; channel < 3; ++channel) *out++ = uint8_t(levels[channel]);
    }
  }
}
