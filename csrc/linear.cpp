// Matrix products over panels, with bias, activation, gate and residual applied as each tile is finished.
#include "int4.h"
#include "ops.h"
#include "products.h"

namespace vlm {
namespace {

// A block of input rows should stay in the L2 cache while the panels stream past it, but be tall enough that
// they stream slowly.
constexpr Int kBlockBytes = 128 << 10;
constexpr Int kMinBlockRows = 48;

// What a tile prefetches: at step k, `step` bytes from `offset + k * step` past the start of each of its panels.
struct Lookahead {
  Int offset, step;
};

// The tile's panels are `spacing` apart.
template <class W, int Rows, int Panels, bool Prefetch>
[[gnu::noinline]] void multiply_tile(const Linear& op, const Inputs<W>& inputs, Int row, Int panel, Int spacing,
                                     Lookahead ahead) {
  const Int depth = panel_steps<W>(op.matrix), stride = inputs.stride;
  const auto* x = inputs.data + row * stride;
  const W* weights[Panels];
  for (int p = 0; p < Panels; ++p) {
    weights[p] = panel_at<W>(op.matrix, panel + p * spacing);
    for (int r = 0; r < Rows; ++r) {
      const Int at = (row + r) * op.matrix.out_features + (panel + p * spacing) * outputs_per_panel(op.matrix);
      prefetch(op.out + at);
      if (op.residual) prefetch(op.residual + at);
    }
  }

  Tile<Rows, 2 * Panels, typename Product<W>::Sum> tile{};
  VLM_UNROLL_FOUR for (Int k = 0; k < depth; ++k) {
    typename Product<W>::Operand vectors[2 * Panels];
    VLM_UNROLL for (int p = 0; p < Panels; ++p) {
      if constexpr (Prefetch) {
        const Int offset = ahead.offset + k * ahead.step;
        prefetch(weights[p], offset);
        if (kStepBytes<W> > kCacheLine && ahead.step > kCacheLine) prefetch(weights[p], offset + kCacheLine);
      }
      load_pair(weights[p] + k * kPanelWidth, vectors + 2 * p);
    }
    tile.add(x + k, stride, vectors);
  }

  Vec sums[Panels][2 * Rows];
  tile.each([&](auto sum, int r, int v) {
    if constexpr (kInteger<W>) {
      sums[v / 2][2 * r + v % 2] = inputs.scales[row + r](sum);
    } else {
      sums[v / 2][2 * r + v % 2] = sum;
    }
  });
  for (int p = 0; p < Panels; ++p) epilogue(op, sums[p], {row, row + Rows}, panel + p * spacing, kInteger<W>);
}

// A tile takes one panel from each of MaxPanels long streams.
// With many rows, each tile prefetches its share of the next panels, so that memory is read at an even pace.
template <class W, int MaxRows, int MaxPanels, bool Prefetch = true>
void multiply_block(const Linear& op, const Inputs<W>& inputs, Range rows, Range panels) {
  const Int passes = ceil_div(rows.size(), MaxRows), spacing = ceil_div(panels.size(), MaxPanels);
  const Int panel_bytes = panel_steps<W>(op.matrix) * kStepBytes<W>, share = panel_bytes / passes;
  for (Int panel = panels.first; panel < panels.first + spacing; ++panel) {
    Lookahead ahead{MaxRows < kTileRows ? kNearBytes : panel_bytes, ceil_div(kStepBytes<W>, passes)};
    with_constant<MaxPanels>(ceil_div(panels.end - panel, spacing), [&](auto width) {
      in_pieces<MaxRows>(rows.size(), [&](Int first, auto height) {
        multiply_tile<W, height.value, decltype(width)::value, Prefetch>(op, inputs, rows.first + first, panel, spacing,
                                                                         ahead);
        ahead.offset += share;
      });
    });
  }
}

Int block_rows(Int row_bytes) { return std::max(kMinBlockRows, kBlockBytes / std::max<Int>(1, row_bytes)); }

// Calls multiply(rows, panels) for each task.
void share_blocks(const Linear& op, Worker& worker, Range panels, Int block_rows, auto multiply) {
  const Range tiles{0, ceil_div(op.rows, kTileRows)};
  const Int blocks = ceil_div(op.rows, block_rows);
  // A few rows are bound by memory, which likes long streams. More are bound by arithmetic, which likes even shares.
  const Int tasks = worker.team.size == 1 ? 1 : worker.team.size * std::min<Int>(tiles.size(), 16);
  const Int strips = std::min(ceil_div(tasks, blocks), ceil_div(panels.size(), kTileVectors / 2));
  worker.share(blocks * strips, [&](Int task) {
    const Range block = tiles.part(task / strips, blocks);
    multiply(Range{block.first * kTileRows, std::min(op.rows, block.end * kTileRows)},
             panels.part(task % strips, strips));
  });
}

template <class W>
void multiply_on_vectors(const Linear& op, Worker& worker, Range panels) {
  const Inputs<W> inputs = prepare<W>(op, worker);
  // Each block widens FP8 weights again, so those are taller.
  const Int height = block_rows(inputs.stride * sizeof(*inputs.data)) * (kFp8Weights<W> ? 2 : 1);
  share_blocks(op, worker, panels, height, [&](Range rows, Range strip) {
    if constexpr (kFp8Weights<W>) {
      multiply_fp8(op, inputs, rows, strip);
    } else if constexpr (kOneStream) {
      if (op.rows <= kTileRows) return multiply_block<W, kTileRows, 1, false>(op, inputs, rows, strip);
      multiply_block<W, kTileRows, kTileVectors / 2>(op, inputs, rows, strip);
    } else {
      if (op.rows == 1) return multiply_block<W, 1, 4>(op, inputs, rows, strip);
      if (op.rows <= 3) return multiply_block<W, 3, 2>(op, inputs, rows, strip);
      multiply_block<W, kTileRows, kTileVectors / 2>(op, inputs, rows, strip);
    }
  });
}

void multiply(const Linear& op, Worker& worker, Range panels) {
  if (op.rows == 0 || panels.size() == 0) return;
  if (op.matrix.format == Format::int4x4) return multiply_int4(op, worker, panels);
  with_weights(op.matrix.format, [&]<class W>(W) {
    if constexpr (Inputs<W>::kTiled) {
      multiply_on_amx<W>(op, worker, panels);
    } else {
      multiply_on_vectors<W>(op, worker, panels);
    }
  });
}

}  // namespace

Int workspace(const Linear& op, Int) {
  Int floats = op.matrix.format == Format::int4x4 ? int4_workspace(op) : 0;
  with_weights(op.matrix.format, [&]<class W>(W) { floats = rounded_floats<W>(op.matrix, op.rows); });
  return floats;
}

void run(const Linear& op, Worker& worker) { multiply(op, worker, {0, panel_count(op.matrix)}); }

void multiply_alone(const Linear& op, Range panels) {
  static thread_local Buffer rounded;
  Team alone{1, rounded.reserve(workspace(op, 1))};
  Worker only(alone);
  multiply(op, only, panels);
}

}  // namespace vlm
