// Writing 4-bit codes into panels, rounding floats to them, and reading rows back.
#include "int4.h"
#include "int8.h"

namespace vlm {
namespace {

// Where the top level may lie, as a share of a group's largest weight. The same as in formats.py.
constexpr float kReaches[] = {0.78f, 0.84f, 0.9f, 0.96f, 1.02f, 1.08f, 1.16f, 1.26f};
constexpr int kMagnitudes = 8;  // the rising levels, which the other codes negate
constexpr Int kLargestGroup = 128;

// For each size, the choice that belongs to the nearest level, at `unit` for each.
VLM_INLINE Vec nearest(Vec sizes, const Vec* between, float unit, const Vec* choices) {
  const Vec levels = sizes * (1 / unit);
  Vec chosen = choices[0];
  VLM_UNROLL for (int i = 1; i < kMagnitudes; ++i) chosen = levels > between[i] ? choices[i] : chosen;
  return chosen;
}

// Writes the codes with the least squared error, and returns their scale: the best of several roundings, each with
// its own best scale. That is NaN if a weight is not finite.
float round_group(const float* weights, Int count, const int8_t* table, uint8_t* codes) {
  Vec levels[kMagnitudes], between[kMagnitudes], numbers[kMagnitudes], sizes[kLargestGroup / kLanes];
  for (int i = 0; i < kMagnitudes; ++i) {
    levels[i] = splat(table[i]), numbers[i] = splat(i);
    between[i] = (levels[i] + levels[std::max(0, i - 1)]) / 2;
  }
  const Int vectors = count / kLanes;
  const float largest = largest_size(weights, count), top = table[kMagnitudes - 1];
  const float inverse = 1 / std::max(largest, std::numeric_limits<float>::min());
  for (Int v = 0; v < vectors; ++v) sizes[v] = abs(load(weights + v * kLanes)) * inverse * top;

  float best = -1, best_reach = 1, best_scale = 0;
  for (const float reach : kReaches) {
    Vec overlaps{}, squares{};
    for (Int v = 0; v < vectors; ++v) {
      const Vec chosen = nearest(sizes[v], between, reach, levels);
      overlaps = fma(chosen, sizes[v], overlaps), squares = fma(chosen, chosen, squares);
    }
    const float overlap = sum(overlaps), scale = overlap / sum(squares);
    if (overlap * scale > best) best = overlap * scale, best_reach = reach, best_scale = scale;
  }
  for (Int v = 0; v < vectors; ++v) {
    const Ints magnitude = __builtin_convertvector(nearest(sizes[v], between, best_reach, numbers), Ints);
    store_bytes(codes + v * kLanes, Bits(magnitude | ((load(weights + v * kLanes) < 0) & kMagnitudes)));
  }
  return best_scale * largest / top;
}

// Scales are written a panel's width apart.
template <class Source>
void round_row(const Pack& op, const Int4Panels& matrix, Int row, uint8_t* codes, float* scales) {
  const Source* source = static_cast<const Source*>(op.source) + row * op.row_stride;
  for (Int group = 0; group < matrix.groups; ++group) {
    const Int first = 4 * matrix.steps_of(group).first, count = 4 * matrix.steps_of(group).size();
    Source gathered[kLargestGroup] = {};
    std::copy_n(source + first, std::min(count, matrix.book.columns - first), gathered);
    Block blocks[kLargestGroup / kBlockFeatures];
    for (Int i = 0; i < count / kBlockFeatures; ++i) {
      for (int v = 0; v < kBlockVectors; ++v) blocks[i][v] = load(gathered + i * kBlockFeatures + v * kLanes);
      flip_and_scale(blocks[i]), butterflies(blocks[i]);
    }
    scales[group * kPanelWidth] =
        round_group(reinterpret_cast<float*>(blocks), count, matrix.book.levels, codes + first);
  }
}

}  // namespace

// The source's columns are adjacent: floats if the matrix is rotated, and otherwise a code in each byte.
void pack_int4(const Pack& op, Int panel) {
  const Int4Panels matrix(op.matrix);
  const Int steps = matrix.steps, scale_count = matrix.groups * kPanelWidth;
  float* scales = scratch(scale_count + steps * kPanelWidth);
  auto* codes = reinterpret_cast<Int8x4*>(scales + scale_count);
  std::memset(scales, 0, 4 * (scale_count + steps * kPanelWidth));
  for (Int lane = 0; lane < kPanelWidth; ++lane) {
    const Int row = source_row(op.matrix, panel, lane);
    auto* to = reinterpret_cast<uint8_t*>(codes + lane * steps);
    if (row < 0) continue;
    if (op.matrix.rotated) {
      with_format(op.format, [&]<class Source>(Source) { round_row<Source>(op, matrix, row, to, scales + lane); });
    } else {
      std::copy_n(static_cast<const uint8_t*>(op.source) + row * op.row_stride, matrix.book.columns, to);
    }
  }
  for (Int step = 0; step < steps; step += kLanes) {
    Bits square[kLanes];
    for (Int lane = 0; lane < kLanes; ++lane) {
      const Int8x4* from = codes + lane * steps + step;
      square[lane] = (read<Bits>(from) & 0x0F0F0F0F) | (read<Bits>(from + kLanes * steps) & 0x0F0F0F0F) << 4;
    }
    transpose(square);
    std::memcpy(matrix.codes(panel, step), square, sizeof square);
  }
  for (Int group = 0; op.matrix.rotated && group < matrix.groups; ++group) {
    Vec pair[2];
    load_pair(scales + group * kPanelWidth, pair);
    store_pair(static_cast<BFloat16*>(matrix.book.scales) + matrix.index(panel, group), pair);
  }
}

void unpack_int4(const Matrix& whole, Int row, float* out) {
  const Int4Panels matrix(whole);
  const Int panel = row / kPanelWidth, half = row % kPanelWidth / kLanes, lane = row % kLanes;
  float* weights = scratch(4 * matrix.steps);
  for (Int group = 0; group < matrix.groups; ++group) {
    Vec scales[2];
    Bytes zeros[2];
    matrix.load_scales(panel, group, scales), matrix.load_zeros(panel, group, zeros);
    const float scale = scales[half][lane] * (whole.scales ? whole.scales[row] : 1);
    const int zero = zeros[half][4 * lane];
    for (Int step = matrix.steps_of(group).first; step < matrix.steps_of(group).end; ++step) {
      const uint32_t codes = uint32_t(matrix.codes(panel, step)[lane]) >> 4 * half;
      for (int i = 0; i < 4; ++i) weights[4 * step + i] = (matrix.book.levels[codes >> 8 * i & 15] - zero) * scale;
    }
  }
  for (Int k = 0; whole.rotated && k < 4 * matrix.steps; k += kBlockFeatures) {
    Block& block = *reinterpret_cast<Block*>(weights + k);
    butterflies(block), flip_and_scale(block);
  }
  for (Int k = 0; k < matrix.book.columns; ++k) {
    const Int feature = matrix.book.order ? matrix.book.order[k] : k;
    if (feature >= 0) out[feature] = weights[k];
  }
}

}  // namespace vlm
