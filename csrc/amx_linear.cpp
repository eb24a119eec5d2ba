// Matrix products on AMX, for any number of rows, so that a row's result does not depend on how many there are.
//
// A slab is a stretch of one panel. It stays near the core while a block of input rows streams past it from the L2
// cache, 32 rows at a time. The matrix unit leaves the vector units idle, so between its instructions they finish
// the 32 rows before, widen FP8 weights, and prefetch the next slab.
#include "prefetcher.h"
#include "products.h"

namespace vlm {
namespace {

constexpr Int kBlockRows = 256;   // fewer would ask for weights faster than the L3 cache gives them
constexpr Int kSlabTiles = 20;
constexpr Int kStripPanels = 16;  // whose sums wait in the L2 cache from one slab to the next
constexpr Int kBandRows = 2 * kAmxRows, kBandFloats = kBandRows * kPanelWidth;
constexpr Int kWidenAhead = 2, kWidenRing = 8;  // in tiles

constexpr Int kPageBytes = 4096;  // the hardware follows one stream in each page of memory

struct MemoryPage {
  uintptr_t first;

  const void* operator()(Int i) const { return reinterpret_cast<const void*>(first + i * kPageBytes); }
};

Prefetcher<MemoryPage> prefetcher(const void* from, Int bytes) {
  const Int before = reinterpret_cast<uintptr_t>(from) % kPageBytes;
  return {{reinterpret_cast<uintptr_t>(from) - before}, bytes ? ceil_div(before + bytes, kPageBytes) : 0, kPageBytes};
}

// A short slab stays in the L1 cache. But only a panel's last slab hides the epilogue, so two are worse than one.
Int slab_count(Int tiles) { return tiles <= 2 * kSlabTiles ? 1 : ceil_div(tiles, kSlabTiles); }

template <class W>
class Task {
  using Input = typename Product<W>::Input;

 public:
  Task(const Linear& op, const Inputs<W>& inputs, Range rows, bool streams)
      : op(op),
        inputs(inputs),
        rows(rows),
        tiles{0, inputs.stride / kAmxSteps},
        slabs(slab_count(tiles.size())),
        bands(ceil_div(rows.size(), kBandRows)),
        grouped(op.matrix.group_size),
        streams(streams) {
    const Int widened_floats = kFp8Weights<W> ? ceil_div(tiles.size(), slabs) * kAmxSteps * kPanelWidth : 0;
    float* memory = scratch(widened_floats + (slabs > 1 ? kStripPanels * bands * kBandFloats : 0));
    widened = reinterpret_cast<Input*>(memory), waiting = memory + widened_floats;
  }

  void run(Range panels) {
    bands == 1 ? run_one_band(panels) : run_bands(panels);
    const Epilogue epilogue = epilogue_of(finished.panel);
    while (finished.rows.size()) finish_row(epilogue, finished);
    if (streams) std::atomic_thread_fence(std::memory_order_seq_cst);
  }

 private:
  // Sums that still need their epilogue.
  struct Finished {
    const float* sums;
    Range rows;
    Int panel;
  };

  // Memory is the limit, so the panels are read in their own order, and the prefetcher never rests.
  void run_one_band(Range panels) {
    constexpr Int kTileBytes = kAmxSteps * kPanelWidth * sizeof(W);
    auto ahead = prefetcher(weights_at(panels.first, 0), panels.size() * tiles.size() * kTileBytes);
    ahead.spread(panels.size() * tiles.size());
    ahead.fetch(ahead.kStreams * kPageBytes);
    for (Int panel = panels.first; panel < panels.end; ++panel, turn ^= 1)
      for (Int slab = 0; slab < slabs; ++slab) multiply(panel, slab, 0, buffers[turn], ahead);
  }

  void run_bands(Range panels) {
    const Int strips = slabs > 1 ? ceil_div(panels.size(), kStripPanels) : 1;
    for (Int index = 0; index < strips; ++index) {
      const Range strip = panels.part(index, strips);
      for (Int slab = 0; slab < slabs; ++slab) {
        for (Int panel = strip.first; panel < strip.end; ++panel) {
          const bool strip_ends = panel + 1 == strip.end;
          const Int next_panel = strip_ends && slab + 1 < slabs ? strip.first : panel + 1;
          const Range next = slab_steps((slab + strip_ends) % slabs);
          const Int bytes = next_panel < panels.end ? next.size() * kPanelWidth * sizeof(W) : 0;
          auto ahead = prefetcher(weights_at(next_panel, next.first), bytes);
          ahead.spread(bands * slab_steps(slab).size() / kAmxSteps);
          for (Int band = 0; band < bands; ++band, turn ^= 1) {
            float* totals = slabs > 1 ? waiting + ((panel - strip.first) * bands + band) * kBandFloats : buffers[turn];
            multiply(panel, slab, band, totals, ahead);
          }
        }
      }
    }
  }

  void multiply(Int panel, Int slab, Int band, float* totals, Prefetcher<MemoryPage>& ahead) {
    const bool tall = band_rows(band).size() > kAmxRows;
    tall ? multiply<2>(panel, slab, band, totals, ahead) : multiply<1>(panel, slab, band, totals, ahead);
  }

  Range slab_steps(Int slab) const {
    const Range part = tiles.part(slab, slabs);
    return {part.first * kAmxSteps, part.end * kAmxSteps};
  }
  Range band_rows(Int band) const {
    return {rows.first + band * kBandRows, std::min(rows.end, rows.first + (band + 1) * kBandRows)};
  }
  const W* weights_at(Int panel, Int step) const { return panel_at<W>(op.matrix, panel) + step * kPanelWidth; }
  VLM_INLINE Epilogue epilogue_of(Int panel) const { return {op, panel, op.matrix.scales && !grouped, streams}; }

  VLM_INLINE void finish_row(const Epilogue& epilogue, Finished& some) const {
    const Int row = some.rows.first++;
    const float* sums = std::exchange(some.sums, some.sums + kPanelWidth);
    if constexpr (kInteger<W>) {
      const RowScale scale = inputs.scales[row];
      epilogue(row, scale(read<Ints>(sums)), scale(read<Ints>(sums + kLanes)));
    } else {
      epilogue(row, load(sums), load(sums + kLanes));
    }
  }

  // Where a tile of a slab is widened to. A single band reads it only once, so a few places take turns.
  VLM_INLINE Input* widened_tile(Int tile) const {
    return widened + (bands > 1 ? tile : tile % kWidenRing) * kAmxSteps * kPanelWidth;
  }

  VLM_INLINE void widen(const W* slab, Int tile) const {
    if constexpr (kFp8Weights<W>) {
      Bits* to = reinterpret_cast<Bits*>(widened_tile(tile));
      VLM_UNROLL_FOUR for (Int k = 0; k < kAmxSteps; ++k)
          ToBFloat16::load(slab + (tile * kAmxSteps + k) * kPanelWidth, to + 2 * k);
    }
  }

  // Adds one slab's products for one band of rows to `totals`.
  template <int RowTiles>
  [[gnu::noinline]] void multiply(Int panel, Int slab, Int band, float* totals, Prefetcher<MemoryPage>& shared_ahead) {
    using Sums = AmxSums<Input, RowTiles>;
    const Range steps = slab_steps(slab), own = band_rows(band);
    const Int count = steps.size() / kAmxSteps, apart = kAmxRows * inputs.stride * sizeof(Input);
    const Input* x = inputs.data + inputs.offset(own.first, steps.first);
    const W* weights = weights_at(panel, steps.first);
    const bool last = slab + 1 == slabs;
    auto ahead = shared_ahead;
    Finished before = finished;
    const Epilogue epilogue = epilogue_of(before.panel), own_epilogue = epilogue_of(panel);
    const Int pace = ceil_div(std::max(before.rows.size(), own.size()), std::max<Int>(1, count));
    Int asked = last && !streams ? own.first : own.end;

    const auto add_tiles = [&](Range part) __attribute__((always_inline)) {
      for (Int tile = part.first; tile < part.end; ++tile) {
        const void* from = weights + tile * kAmxSteps * kPanelWidth;
        if constexpr (kFp8Weights<W>) from = widened_tile(tile);
        Sums::template add<RowTiles == 1 ? kL1 : kL2, RowTiles == 1 ? kL2 : kL1>(
            {x + tile * kAmxRows * kAmxSteps, apart, kCacheLine}, {from, kCacheLine, 2 * kCacheLine});
        ahead.after(1);
        if (band == 0 && tile + kWidenAhead < count) widen(weights, tile + kWidenAhead);
        for (Int i = 0; i < pace; ++i) {
          if (asked < own.end) own_epilogue.prefetch_row<kL2>(asked++);
          if (before.rows.size()) finish_row(epilogue, before);
        }
      }
    };

    for (Int tile = 0; band == 0 && tile < std::min(count, kWidenAhead); ++tile) widen(weights, tile);
    if (kFp8Weights<W> && grouped) {
      if (slab == 0) std::fill_n(totals, kBandFloats, 0.0f);
      each_group<W>(op.matrix, steps, [&](Range part, Int group) __attribute__((always_inline)) {
        alignas(kCacheLine) float sums[kBandFloats];
        Vec scales[2];
        load_pair(group_scales(op.matrix, panel) + group * kPanelWidth, scales);
        Sums::zero();
        add_tiles({(part.first - steps.first) / kAmxSteps, (part.end - steps.first) / kAmxSteps});
        Sums::store(sums, kPanelWidth);
        for (Int i = 0; i < own.size() * kPanelWidth; i += kPanelWidth) VLM_UNROLL for (int v = 0; v < 2; ++v) {
            const Int at = i + v * kLanes;
            store(totals + at, fma(load(sums + at), scales[v], load(totals + at)));
          }
      });
    } else {
      slab == 0 ? Sums::zero() : Sums::load(totals, kPanelWidth);
      add_tiles({0, count});
      Sums::store(totals, kPanelWidth);
    }
    while (before.rows.size()) finish_row(epilogue, before);
    finished = last ? Finished{totals, own, panel} : before;
    shared_ahead = ahead;
  }

  const Linear& op;
  const Inputs<W>& inputs;
  const Range rows, tiles;
  const Int slabs, bands;
  const bool grouped, streams;
  Input* widened;
  float* waiting;
  Finished finished{};
  alignas(kCacheLine) float buffers[2][kBandFloats];
  int turn = 0;
};

template <class W>
void share_blocks(const Linear& op, Worker& worker, Range panels, bool streams) {
  const Inputs<W> inputs = prepare<W>(op, worker);
  const Range bands{0, ceil_div(op.rows, kBandRows)};
  const Int blocks = ceil_div(op.rows, kBlockRows), threads = worker.team.size;
  // A few rows are bound by memory, which likes long streams. More are bound by arithmetic, which likes even shares.
  const Int tasks = threads == 1 ? 1 : threads * std::min<Int>(bands.size(), 8);
  // But each task reads its block's inputs again, so it should have a strip's worth of panels.
  const Int most = std::max(ceil_div(2 * threads, blocks), panels.size() / kStripPanels);
  const Int strips = std::min({ceil_div(tasks, blocks), most, panels.size()});
  worker.share(blocks * strips, [&](Int task) {
    const Range block = bands.part(task % blocks, blocks);
    const Range rows{block.first * kBandRows, std::min(op.rows, block.end * kBandRows)};
    Task<W>(op, inputs, rows, streams).run(panels.part(task / blocks, strips));
  });
}

}  // namespace

template <class W>
void multiply_on_amx(const Linear& op, Worker& worker, Range panels) {
  const Matrix& matrix = op.matrix;
  const Range bands{0, ceil_div(op.rows, kBandRows)};
  const Int threads = worker.team.size, blocks = ceil_div(op.rows, kBlockRows);
  // A result that no L2 cache could keep is written past the caches, which saves reading each line first.
  const bool aligned = (reinterpret_cast<uintptr_t>(op.out) | 4 * matrix.out_features) % kCacheLine == 0;
  const bool streams = aligned && !op.residual && 4 * op.rows * matrix.out_features > threads << 21;
  if (blocks < 2 * threads) return share_blocks<W>(op, worker, panels, streams);
  // With blocks to spare, one thread rounds a block and multiplies it, so the rounded rows never leave its cache.
  worker.share(round_up(blocks, threads), [&](Int task) {
    const Range block = bands.part(task, round_up(blocks, threads));
    const Int first = block.first * kBandRows, skipped = first * matrix.out_features;
    Linear part = op;
    part.rows = std::min(op.rows, block.end * kBandRows) - first;
    part.x += first * matrix.in_features, part.out += skipped, part.residual += op.residual ? skipped : 0;
    static thread_local Buffer rounded;
    Team alone{1, rounded.reserve(rounded_floats<W>(matrix, part.rows))};
    Worker only(alone);
    share_blocks<W>(part, only, panels, streams);
  });
}

template void multiply_on_amx<Int8x4>(const Linear&, Worker&, Range);
template void multiply_on_amx<BFloat16x2>(const Linear&, Worker&, Range);
template void multiply_on_amx<Fp8x2>(const Linear&, Worker&, Range);

}  // namespace vlm
