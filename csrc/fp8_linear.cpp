// Matrix products over FP8 panels. Each group of input features is summed by itself, then scaled and added.
#include "products.h"

namespace vlm {
namespace {

constexpr Int kWidenedSteps = 4096 / (kPanelWidth * kTileVectors / 2);  // 16 KiB, to stay in the L1 cache

// Adds a pair of one group's sums to `totals`.
template <class Decoder>
VLM_INLINE void add_group(const float* scales, Vec first, Vec second, Vec* totals) {
  Vec sums[] = {first, second};
  Decoder::restore(sums);
  VLM_UNROLL for (int v = 0; v < 2; ++v) totals[v] = fma(sums[v], load(scales + v * kLanes), totals[v]);
}

template <class Decoder, int Rows, int Vectors>
VLM_INLINE void add_step(Tile<Rows, Vectors>& tile, const auto* x, Int stride, const auto* const* weights, Int k) {
  typename Product<typename Decoder::Stored>::Operand vectors[Vectors];
  VLM_UNROLL for (int p = 0; p < Vectors / 2; ++p) Decoder::load(weights[p] + k * kPanelWidth, vectors + 2 * p);
  tile.add(x + k, stride, vectors);
}

// Widens in registers. The tile's panels are `spacing` apart.
template <class Decoder, int Rows, int Panels, class W>
[[gnu::noinline]] void multiply_tile(const Linear& op, const Inputs<W>& inputs, Int panel, Int spacing) {
  constexpr int kLineSteps = kCacheLine / kStepBytes<W>;
  const Matrix& matrix = op.matrix;
  const auto* x = inputs.data;
  const Int stride = inputs.stride;
  const W* weights[Panels];
  const float* scales[Panels];
  for (int p = 0; p < Panels; ++p) {
    weights[p] = panel_at<W>(matrix, panel + p * spacing);
    scales[p] = group_scales(matrix, panel + p * spacing);
    prefetch(scales[p]);
  }
  Vec totals[Panels][2 * Rows] = {};
  each_group<W>(matrix, {0, panel_steps<W>(matrix)}, [&](Range steps, Int group) {
    Tile<Rows, 2 * Panels> tile{};
    for (int p = 0; p < Panels; ++p) prefetch(scales[p] + (group + 1) * kPanelWidth);
    Int k = steps.first;
    for (; k + kLineSteps <= steps.end; k += kLineSteps) {
      if constexpr (!kOneStream) {
        VLM_UNROLL for (int p = 0; p < Panels; ++p) prefetch(weights[p], k * kStepBytes<W> + kNearBytes);
      }
      // Unrolled, this makes GCC spill.
      _Pragma("GCC unroll 1") for (int i = 0; i < kLineSteps; ++i) add_step<Decoder>(tile, x, stride, weights, k + i);
    }
    for (; k < steps.end; ++k) add_step<Decoder>(tile, x, stride, weights, k);
    VLM_UNROLL for (int p = 0; p < Panels; ++p) {
      const float* factors = scales[p] + group * kPanelWidth;
      VLM_UNROLL for (int r = 0; r < Rows; ++r)
          add_group<Decoder>(factors, tile.sums[r][2 * p], tile.sums[r][2 * p + 1], totals[p] + 2 * r);
    }
  });
  for (int p = 0; p < Panels; ++p) epilogue(op, totals[p], {0, Rows}, panel + p * spacing, false);
}

// All rows fit in one tile, which takes a panel from each of several long streams.
template <class Decoder>
void multiply_few(const Linear& op, const Inputs<typename Decoder::Stored>& inputs, Range panels) {
  with_constant<kTileRows>(op.rows, [&]<class Rows>(Rows) {
    constexpr int kPanels = kOneStream ? 1 : Rows::value == 1 ? 4 : Rows::value == 2 ? 2 : kTileVectors / 2;
    const Int spacing = ceil_div(panels.size(), kPanels);
    for (Int panel = panels.first; panel < panels.first + spacing; ++panel) {
      with_constant<kPanels>(ceil_div(panels.end - panel, spacing), [&](auto width) {
        multiply_tile<Decoder, Rows::value, width.value>(op, inputs, panel, spacing);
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
template <class Decoder, int Rows, int Panels, class Input, class W>
[[gnu::noinline]] void continue_tile(const Input* x, Int stride, const Input* widened, Int steps, bool fresh,
                                     Vec (*sums)[kTileVectors], const W* next, Int pace) {
  Tile<Rows, 2 * Panels> tile;
  tile.each([&](Vec& sum, int r, int v) { sum = fresh ? Vec{} : sums[r][v]; });
  const Input* weights[Panels];
  for (int p = 0; p < Panels; ++p) weights[p] = widened + p * kWidenedSteps * kPanelWidth;
  VLM_UNROLL_FOUR for (Int k = 0; k < steps; ++k) {
    VLM_UNROLL for (int p = 0; p < Panels; ++p) prefetch(next + p * stride * kPanelWidth, k * pace);
    add_step<Widened<Decoder>>(tile, x, stride, weights, k);
  }
  tile.each([&](Vec sum, int r, int v) { sums[r][v] = sum; });
}

// Widens a stretch of adjacent panels once, for all the tiles of a block of rows.
template <class Decoder, int Panels, class W>
void multiply_widened(const Linear& op, const Inputs<W>& inputs, Range rows, Int panel) {
  using Input = typename Product<W>::Input;
  const Matrix& matrix = op.matrix;
  const Int height = rows.size(), stride = inputs.stride, passes = ceil_div(height, kTileRows);
  constexpr Int kWidenedFloats = Panels * kWidenedSteps * kPanelWidth;
  float* widened = scratch(kWidenedFloats + height * (kTileVectors + 2 * Panels) * kLanes);
  const auto sums = reinterpret_cast<Vec(*)[kTileVectors]>(widened + kWidenedFloats);
  Vec* totals = sums[height];  // by panel, then row
  std::fill_n(totals, 2 * Panels * height, Vec{});
  const W* weights = panel_at<W>(matrix, panel);

  each_group<W>(matrix, {0, stride}, [&](Range span, Int group) {
    for (Int first = span.first; first < span.end; first += kWidenedSteps) {
      const Int steps = std::min(kWidenedSteps, span.end - first), pace = ceil_div(kPanelWidth * sizeof(W), passes);
      for (int p = 0; p < Panels; ++p) {
        const W* from = weights + (p * stride + first) * kPanelWidth;
        auto* to = reinterpret_cast<typename Product<W>::Operand*>(widened) + 2 * p * kWidenedSteps;
        VLM_UNROLL_FOUR for (Int k = 0; k < steps; ++k) Widened<Decoder>::widen(from + k * kPanelWidth, to + 2 * k);
      }
      const W* next = weights + (first + steps < stride ? first + steps : Panels * stride) * kPanelWidth;
      Int pass = 0;
      in_pieces<kTileRows>(height, [&](Int row, auto size) {
        continue_tile<Decoder, size.value, Panels>(inputs.data + (rows.first + row) * stride + first, stride,
                                                   reinterpret_cast<const Input*>(widened), steps, first == span.first,
                                                   sums + row, next + pass++ * steps * kPanelWidth / passes, pace);
      });
    }
    for (int p = 0; p < Panels; ++p) {
      const float* scales = group_scales(matrix, panel + p) + group * kPanelWidth;
      for (Int r = 0; r < height; ++r)
        add_group<Widened<Decoder>>(scales, sums[r][2 * p], sums[r][2 * p + 1], totals + 2 * (p * height + r));
    }
  });
  for (int p = 0; p < Panels; ++p) epilogue(op, totals + 2 * p * height, rows, panel + p, false);
}

template <class Decoder>
void multiply_many(const Linear& op, const Inputs<typename Decoder::Stored>& inputs, Range rows, Range panels) {
  in_pieces<kTileVectors / 2>(panels.size(), [&](Int first, auto width) {
    multiply_widened<Decoder, width.value>(op, inputs, rows, panels.first + first);
  });
}

template <class Decoder>
void multiply(const Linear& op, const Inputs<typename Decoder::Stored>& inputs, Range rows, Range panels) {
  op.rows > kTileRows ? multiply_many<Decoder>(op, inputs, rows, panels) : multiply_few<Decoder>(op, inputs, panels);
}

}  // namespace

void multiply_fp8(const Linear& op, const Inputs<Fp8>& inputs, Range rows, Range panels) {
#ifdef VLM_FP8_BY_SHIFTS
  if (ByShifts::suits_thread()) {
    if (op.rows > kTileRows) return multiply_many<ByShifts>(op, inputs, rows, panels);
    if (const float* x = enlarged_inputs(op)) return multiply_few<ByShifts>(op, {x, inputs.stride}, panels);
  }
#endif
  multiply<ThroughFloat16>(op, inputs, rows, panels);
}

#if defined(VLM_BFLOAT16_DOT) && !defined(VLM_AMX)
void multiply_fp8(const Linear& op, const Inputs<Fp8x2>& inputs, Range rows, Range panels) {
  multiply<ToBFloat16>(op, inputs, rows, panels);
}
#endif

}  // namespace vlm
