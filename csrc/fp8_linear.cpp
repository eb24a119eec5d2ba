// Matrix products over FP8 panels. Each group of input features is summed by itself, then scaled and added.
#include "products.h"

namespace vlm {
namespace {

constexpr int kLineSteps = kCacheLine / kPanelWidth;
constexpr Int kWidenedSteps = 4096 / (kPanelWidth * kTileVectors / 2);  // 16 KiB, to stay in the L1 cache

// Calls body(features, group) for each run of input features that share their scales.
VLM_INLINE void each_group(const Matrix& matrix, auto body) {
  for (Int first = 0, group = 0; first < matrix.in_features; ++group) {
    const Int end = matrix.group_size
                        ? std::min(matrix.in_features, (group + 1) * matrix.group_size - matrix.group_offset)
                        : matrix.in_features;
    body(Range{std::exchange(first, end), end}, group);
  }
}

// Adds a pair of one group's sums to `totals`.
template <class Decoder>
VLM_INLINE void add_group(const float* scales, Vec first, Vec second, Vec* totals) {
  Vec sums[] = {first, second};
  Decoder::restore(sums);
  VLM_UNROLL for (int v = 0; v < 2; ++v) totals[v] = fma(sums[v], load(scales + v * kLanes), totals[v]);
}

template <class Decoder, int Rows, int Vectors>
VLM_INLINE void add_step(Tile<Rows, Vectors>& tile, const float* x, Int stride, const auto* const* weights, Int k) {
  Vec vectors[Vectors];
  VLM_UNROLL for (int p = 0; p < Vectors / 2; ++p) Decoder::load(weights[p] + k * kPanelWidth, vectors + 2 * p);
  tile.add(x + k, stride, vectors);
}

// Widens in registers. The tile's panels are `spacing` apart.
template <class Decoder, int Rows, int Panels>
[[gnu::noinline]] void multiply_tile(const Linear& op, const float* x, Int panel, Int spacing) {
  const Matrix& matrix = op.matrix;
  const Fp8* weights[Panels];
  const float* scales[Panels];
  for (int p = 0; p < Panels; ++p) {
    weights[p] = panel_at<Fp8>(matrix, panel + p * spacing);
    scales[p] = group_scales(matrix, panel + p * spacing);
    prefetch(scales[p]);
  }
  Vec totals[Panels][2 * Rows] = {};
  each_group(matrix, [&](Range steps, Int group) {
    Tile<Rows, 2 * Panels> tile{};
    for (int p = 0; p < Panels; ++p) prefetch(scales[p] + (group + 1) * kPanelWidth);
    Int k = steps.first;
    for (; k + kLineSteps <= steps.end; k += kLineSteps) {
      VLM_UNROLL for (int p = 0; p < Panels; ++p) prefetch(weights[p], k * kPanelWidth + kNearBytes);
      // Unrolled, this makes GCC spill.
      _Pragma("GCC unroll 1") for (int i = 0; i < kLineSteps; ++i)
          add_step<Decoder>(tile, x, matrix.in_features, weights, k + i);
    }
    for (; k < steps.end; ++k) add_step<Decoder>(tile, x, matrix.in_features, weights, k);
    VLM_UNROLL for (int p = 0; p < Panels; ++p) {
      const float* factors = scales[p] + group * kPanelWidth;
      VLM_UNROLL for (int r = 0; r < Rows; ++r)
          add_group<Decoder>(factors, tile.sums[r][2 * p], tile.sums[r][2 * p + 1], totals[p] + 2 * r);
    }
  });
  for (int p = 0; p < Panels; ++p) epilogue(op, totals[p], nullptr, {0, Rows}, panel + p * spacing);
}

// All rows fit in one tile, which takes a panel from each of several long streams.
template <class Decoder>
void multiply_few(const Linear& op, const float* x, Range panels) {
  with_constant<kTileRows>(op.rows, [&]<class Rows>(Rows) {
    constexpr int kPanels = Rows::value == 1 ? 4 : Rows::value == 2 ? 2 : kTileVectors / 2;
    const Int spacing = ceil_div(panels.size(), kPanels);
    for (Int panel = panels.first; panel < panels.first + spacing; ++panel) {
      with_constant<kPanels>(ceil_div(panels.end - panel, spacing), [&](auto width) {
        multiply_tile<Decoder, Rows::value, width.value>(op, x, panel, spacing);
      });
    }
  });
}

#ifdef VLM_FP8_BY_SHIFTS
// The inputs as ByShifts takes them, or null if one is outside its range.
const float* enlarged_inputs(const Linear& op) {
  const Int count = op.rows * op.matrix.in_features;
  float* enlarged = scratch(round_up(count, kLanes));
  Ints outside{};
  for (Int i = 0; i < count; i += kLanes) {
    const Vec x = load(op.x + i, count - i);
    outside |= (abs(x) > ByShifts::kLargestInput) | ((abs(x) < ByShifts::kSmallestInput) & (x != 0));
    store(enlarged + i, x * ByShifts::kInputFactor);
  }
  return sum(__builtin_convertvector(outside, Vec)) == 0 ? enlarged : nullptr;
}
#endif

// Carries a tile's sums on over `steps` widened steps of adjacent panels, while it prefetches from `next`.
template <int Rows, int Panels>
[[gnu::noinline]] void continue_tile(const float* x, Int stride, const float* widened, Int steps, bool fresh,
                                     Vec (*sums)[kTileVectors], const Fp8* next, Int pace) {
  Tile<Rows, 2 * Panels> tile;
  tile.each([&](Vec& sum, int r, int v) { sum = fresh ? Vec{} : sums[r][v]; });
  const float* weights[Panels];
  for (int p = 0; p < Panels; ++p) weights[p] = widened + p * kWidenedSteps * kPanelWidth;
  VLM_UNROLL_FOUR for (Int k = 0; k < steps; ++k) {
    VLM_UNROLL for (int p = 0; p < Panels; ++p) prefetch(next, p * stride * kPanelWidth + k * pace);
    add_step<Widened<ThroughFloat16>>(tile, x, stride, weights, k);
  }
  tile.each([&](Vec sum, int r, int v) { sums[r][v] = sum; });
}

// Widens a stretch of adjacent panels once, for all the tiles of a block of rows.
template <class Decoder, int Panels>
void multiply_widened(const Linear& op, Range rows, Int panel) {
  const Matrix& matrix = op.matrix;
  const Int height = rows.size(), stride = matrix.in_features, passes = ceil_div(height, kTileRows);
  constexpr Int kWidenedFloats = Panels * kWidenedSteps * kPanelWidth;
  float* widened = scratch(kWidenedFloats + height * (kTileVectors + 2 * Panels) * kLanes);
  const auto sums = reinterpret_cast<Vec(*)[kTileVectors]>(widened + kWidenedFloats);
  Vec* totals = sums[height];  // by panel, then row
  std::fill_n(totals, 2 * Panels * height, Vec{});
  const Fp8* weights = panel_at<Fp8>(matrix, panel);

  each_group(matrix, [&](Range features, Int group) {
    for (Int first = features.first; first < features.end; first += kWidenedSteps) {
      const Int steps = std::min(kWidenedSteps, features.end - first), pace = ceil_div(kPanelWidth, passes);
      for (int p = 0; p < Panels; ++p) {
        const Fp8* from = weights + (p * stride + first) * kPanelWidth;
        Vec* to = reinterpret_cast<Vec*>(widened) + 2 * p * kWidenedSteps;
        VLM_UNROLL_FOUR for (Int k = 0; k < steps; ++k) Widened<Decoder>::widen(from + k * kPanelWidth, to + 2 * k);
      }
      const Fp8* next = weights + (first + steps < stride ? first + steps : Panels * stride) * kPanelWidth;
      Int pass = 0;
      in_pieces<kTileRows>(height, [&](Int row, auto size) {
        continue_tile<size.value, Panels>(op.x + (rows.first + row) * stride + first, stride, widened, steps,
                                          first == features.first, sums + row,
                                          next + pass++ * steps * kPanelWidth / passes, pace);
      });
    }
    for (int p = 0; p < Panels; ++p) {
      const float* scales = group_scales(matrix, panel + p) + group * kPanelWidth;
      for (Int r = 0; r < height; ++r)
        add_group<Widened<Decoder>>(scales, sums[r][2 * p], sums[r][2 * p + 1], totals + 2 * (p * height + r));
    }
  });
  for (int p = 0; p < Panels; ++p) epilogue(op, totals + 2 * p * height, nullptr, rows, panel + p);
}

template <class Decoder>
void multiply_many(const Linear& op, Range rows, Range panels) {
  in_pieces<kTileVectors / 2>(panels.size(), [&](Int first, auto width) {
    multiply_widened<Decoder, width.value>(op, rows, panels.first + first);
  });
}

}  // namespace

void multiply_fp8(const Linear& op, Range rows, Range panels) {
  const bool many = op.rows > kTileRows;
#ifdef VLM_FP8_BY_SHIFTS
  if (ByShifts::suits_thread()) {
    if (many) return multiply_many<ByShifts>(op, rows, panels);
    if (const float* x = enlarged_inputs(op)) return multiply_few<ByShifts>(op, x, panels);
  }
#endif
  many ? multiply_many<ThroughFloat16>(op, rows, panels) : multiply_few<ThroughFloat16>(op, op.x, panels);
}

}  // namespace vlm
