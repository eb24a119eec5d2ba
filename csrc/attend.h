// Attention for any number of queries, in one order of operations.
//
// A context is cut into chunks at fixed positions. Each chunk gives a query a partial result that depends on nothing
// else, and these are merged in order. So a result is the same to the bit in a prompt's chunk of any size, in a decode
// step or among draft tokens, and however threads divide the queries or the chunks.
#pragma once

#include "functions.h"
#include "page_products.h"
#include "team.h"

namespace vlm {

// A band of queries goes through the products and the softmax together, while its scores stay in the L1 cache.
template <class Input>
constexpr Int kBandQueries = kOnAmx<Input> ? 2 * kAmxRows : 2 * kTileRows;

// The positions that a sequence's tokens see: from `behind` before their own to `ahead` after it, or to `last`.
struct Visibility {
  Int first_position, length, behind, ahead;
  const int32_t* last = nullptr;  // by token

  Range of(Int token) const {
    const Int own = first_position + token;
    return {std::max<Int>(0, own - behind), std::min(length, (last ? last[token] : own + ahead) + 1)};
  }
};

// Some of the work of one sequence and KV head. Its queries are numbered by token, then by head within the group.
struct Piece {
  Int sequence, head;
  Range queries, chunks;
  Visibility visible;
  Int partials = -1;  // where in the workspace each chunk's results go, if other pieces have other chunks
};

// A partial result is the weighted sum of values, a vector that adds up to the weights' sum, and the score that
// was subtracted from all.
inline Int partial_size(const Attention& a) { return padded_size(a) + 2 * kLanes; }

// Finite, so that a chunk that is hidden from a query gives it zeros and not NaN.
constexpr float kNoScore = std::numeric_limits<float>::lowest();

inline void clear_partials(const Attention& a, float* partials, Int count) {
  const Int stride = partial_size(a);
  std::fill_n(partials, count * stride, 0.0f);
  for (Int i = 1; i <= count; ++i) store(partials + i * stride - kLanes, splat(kNoScore));
}

inline void merge_partials(const Attention& a, float* totals, const float* partials, Int count) {
  const Int stride = partial_size(a), top = stride - kLanes;
  for (; count > 0; --count, totals += stride, partials += stride) {
    if (totals[top] == partials[top]) {  // the same sums, sooner
      for (Int d = 0; d < top; d += kLanes) store(totals + d, load(totals + d) + load(partials + d));
      continue;
    }
    const Vec before = load(totals + top), now = load(partials + top), decay = exp2(-abs(before - now));
    const Vec kept = before < now ? decay : splat(1), added = before < now ? splat(1) : decay;
    for (Int d = 0; d < top; d += kLanes) store(totals + d, fma(load(totals + d), kept, load(partials + d) * added));
    store(totals + top, max(before, now));
  }
}

// Calls body(i, token, head) for each query of a piece.
VLM_INLINE void each_query(const Attention& a, const Piece& piece, auto body) {
  const Int group = group_size(a);
  for (Int i = 0, token = piece.queries.first / group, head = piece.queries.first % group; i < piece.queries.size();
       ++i) {
    body(i, token, piece.head * group + head);
    if (++head == group) head = 0, ++token;
  }
}

inline void write_results(const Attention& a, const Piece& piece, const float* totals, float factor) {
  const Int token_size = a.query_heads * a.head_size;
  each_query(a, piece, [&](Int i, Int token, Int head) {
    const float* total = totals + i * partial_size(a);
    const float scale = factor / sum(load(total + padded_size(a)));
    float* out = a.out + (a.starts[piece.sequence] + token) * token_size + head * a.head_size;
    for (Int d = 0; d < a.head_size; d += kLanes) {
      prefetch(out + d, 8 * 4 * token_size);
      store(out + d, load(total + d) * scale, a.head_size - d);
    }
  });
}

// A softmax without its division: turns each row's scores into weights, in place, and writes their sum and the largest
// score at `sums`. The scores are those of `positions`, and any outside a row's range in `seen` are masked.
template <class Input>
[[gnu::noinline]] void soften(float* scores, Int rows, Range positions, const Range* seen, float* sums, Int stride) {
  const Int count = positions.size();
  for (Int row = 0; row < rows; ++row) {
    float* x = scores + row * kScoreStride;
    const int32_t first = seen[row].first - positions.first, end = seen[row].end - positions.first;
    for (Int i = 0; kOnAmx<Input> && i < count; i += kLanes) store(x + i, load(x + i) * (1 / kFixedPoint));
    const auto hide = [&](Int i) {
      const Ints at = Ints(lane_numbers()) + int32_t(i);
      store(x + i, ((first <= at) & (at < end)) ? load(x + i) : splat(-kInfinity));
    };
    for (Int i = 0; i < std::min<Int>(first, count); i += kLanes) hide(i);
    for (Int i = std::max(0, end) / kLanes * kLanes; i < count; i += kLanes) hide(i);
    Vec top[] = {splat(kNoScore), splat(kNoScore)};
    for (Int i = 0; i < count; i += kPair)
      VLM_UNROLL for (int v = 0; v < 2; ++v) top[v] = max(top[v], load(x + i + v * kLanes));
    store(sums + row * stride + kLanes, splat(max(max(top[0], top[1]))));
  }
  for (Int row = 0; row < rows; ++row) {
    float* x = scores + row * kScoreStride;
    const Vec top = load(sums + row * stride + kLanes);
    Vec mass{};
    _Pragma("GCC unroll 2") for (Int i = 0; i < count; i += kPair) {
      Vec pair[2];
      load_pair(x + i, pair);
      if constexpr (std::is_same_v<Input, float>) {
        for (Vec& score : pair) score = exp2(score - top);
        store_pair(x + i, pair);
      } else {
        for (Vec& score : pair) score = rough_exp2(score - top);
        write(x + i / 2, join_rounded(pair[0], pair[1]));
      }
      mass += pair[0] + pair[1];
    }
    store(sums + row * stride, mass);
  }
}

// Weights for a softmax that subtracts no largest score. So it needs only one pass, which takes each square of scores
// while the tiles multiply the next. They are good for the rows whose sums turn out to be `moderate`.
template <int RowTiles, class T>
[[gnu::noinline]] void score_and_raise(const Attention& a, const BFloat16x2* queries, Int rows, const PageList<T>& keys,
                                       Int first, const Range* seen, float* weights) {
  alignas(kCacheLine) float squares[2][2 * kAmxRows * kPair];
  const Int pace = ceil_div(rows, padded_size(a) / kPair);
  const auto raise = [&](Int key, Int row, Int end) __attribute__((always_inline)) {
    const float* scores = squares[key / kPair % 2];
    VLM_UNROLL_FOUR for (; row < end; ++row) {
      const float* x = scores + row * kPair;
      write(weights + row * kScoreStride + key / 2, fixed_exp2(load(x), load(x + kLanes)));
    }
  };
  for (Int key = 0; key < keys.keys; key += kPair) {
    score_on_amx<RowTiles>(a, queries, keys, key, [&](Int step) __attribute__((always_inline)) {
      if (key) raise(key - kPair, step * pace, std::min(rows, (step + 1) * pace));
    });
    AmxSums<BFloat16x2, RowTiles>::store(squares[key / kPair % 2], kPair);
  }
  raise(keys.keys - kPair, 0, rows);
  if (seen[rows - 1].first <= first && first + keys.keys <= seen[0].end) return;
  for (Int row = 0; row < rows; ++row) {
    float* x = weights + row * kScoreStride;
    const int32_t from = seen[row].first - first, end = seen[row].end - first;
    const auto hide = [&](Int i) {
      const Ints at = 2 * Ints(lane_numbers()) + int32_t(i);
      const auto shown = [&](Ints key) { return Bits((from <= key) & (key < end)); };
      write(x + i / 2, read<Bits>(x + i / 2) & ((shown(at) & 0xFFFF) | shown(at + 1) << 16));
    };
    for (Int i = 0; i < std::min<Int>(from, keys.keys); i += kPair) hide(i);
    for (Int i = std::max(0, end) / kPair * kPair; i < keys.keys; i += kPair) hide(i);
  }
}

// Whether no weight that counts has left float32's range, or will be taken for zero by `merge_partials`.
inline bool moderate(float mass) { return 0x1p-64f < mass && mass < 0x1p64f; }

// Scores are kept in base 2, and on AMX in units of fixed point, which saves a multiplication in each exponential.
template <class Input>
void read_queries(const Attention& a, const Piece& piece, float factor, Input* queries, Range* seen) {
  const float scale = float(kLog2E * a.scale) * factor * (kOnAmx<Input> ? kFixedPoint : 1);
  const Int size = padded_size(a), stride = query_stride<Input>(a), token_bytes = 4 * fused_width(a);
  each_query(a, piece, [&](Int i, Int token, Int head) {
    seen[i] = piece.visible.of(token);
    const float* from = fused_head(a, a.starts[piece.sequence] + token, head);
    for (Int d = 0; d < size; d += kPair) {
      Vec pair[2];
      VLM_UNROLL for (int v = 0; v < 2; ++v) {
        prefetch(from + d + v * kLanes, 8 * token_bytes);
        pair[v] = load(from + d + v * kLanes, a.head_size - d - v * kLanes) * scale;
      }
      if constexpr (std::is_same_v<Input, float>) {
        store_pair(queries + i * stride + d, pair);
      } else {
        write(queries + i * stride + d / 2, join_rounded(pair[0], pair[1]));
      }
    }
  });
}

// A tile of values spans two pages, so two that are not neighbours are copied.
template <class T>
void join_pages(const T** pages, Int count, T* spare, Int elements) {
  for (Int i = 0; i < count; i += 2) {
    if (pages[i + 1] == pages[i] + elements) continue;
    for (const Int page : {i, i + 1}) {
      T* to = spare + page * elements;
      if (pages[page] != to) pages[page] = static_cast<T*>(std::memcpy(to, pages[page], elements * sizeof(T)));
    }
  }
}

template <class Input, class Context>
void attend(const Attention& a, const Piece& piece, const Context& context, float* workspace) {
  using T = typename Context::Element;
  constexpr Int kBand = kBandQueries<Input>;
  const Int size = padded_size(a), stride = partial_size(a), count = piece.queries.size();
  const Int rows = round_up(count, kBand), chunk_floats = kChunkKeys * size * sizeof(T) / 4;
  float* memory = scratch(rows * (size + stride + 4) + kBand * (kScoreStride + stride) + 2 * chunk_floats);
  const auto take = [&](Int floats) { return std::exchange(memory, memory + floats); };
  T* spare[] = {reinterpret_cast<T*>(take(chunk_floats)), reinterpret_cast<T*>(take(chunk_floats))};
  float *scores = take(kBand * kScoreStride), *partials = take(kBand * stride), *totals = take(rows * stride);
  Input* queries = reinterpret_cast<Input*>(take(rows * size));
  Range* seen = reinterpret_cast<Range*>(take(rows * 4));

  // The part of a chunk that any of some queries sees, in whole steps.
  const auto within = [&](Int chunk, Int first, Int end) {
    return Range{std::max(chunk * kChunkKeys, seen[first].first / kKeyStep * kKeyStep),
                 std::min((chunk + 1) * kChunkKeys, round_up(seen[end - 1].end, kKeyStep))};
  };
  read_queries(a, piece, context.factor(kKeys), queries, seen);
  if (a.head_size < size) clear_partials(a, partials, kBand);  // `weigh` may not write their padding
  const bool divided = piece.partials >= 0;
  if (!divided) clear_partials(a, totals, count);

  for (Int chunk = piece.chunks.first; chunk < piece.chunks.end; ++chunk) {
    if (divided) {
      totals = workspace + piece.partials + (chunk - piece.chunks.first) * count * stride;
      clear_partials(a, totals, count);
    }
    const Range listed = within(chunk, 0, count);
    // Few queries wait for memory, so their prefetching runs half a chunk ahead. Many can afford a whole one.
    const void *sources[4 * kChunkKeys], **end = sources;
    const bool starts = chunk == piece.chunks.first, few = count <= kBand;
    if (starts) end = context.sources(kKeys, listed, end);
    if (starts && !few) end = context.sources(kValues, listed, end);
    const Int urgent = end - sources;
    if (few) end = context.sources(kValues, listed, end);
    if (chunk + 1 < piece.chunks.end) {
      end = context.sources(kKeys, within(chunk + 1, 0, count), end);
      if (!few) end = context.sources(kValues, within(chunk + 1, 0, count), end);
    }
    Prefetcher<Listed> ahead({sources}, end - sources, context.source_bytes());
    ahead.fetch(urgent * context.source_bytes());
    const Int sides = few && chunk + 1 == piece.chunks.end ? 1 : 2;
    ahead.spread(rows / kBand * sides * listed.size() * size / kWorkElements);

    const T* pages[2][kChunkPages];
    context.pages(kKeys, listed, spare[kKeys], pages[kKeys]);

    bool has_values = false;
    for (Int first = 0; first < count; first += kBand) {
      const Int height = std::min(kBand, count - first);
      const Range positions = within(chunk, first, first + height);
      if (positions.size() <= 0) continue;
      const auto list = [&](Side side) {
        const Int skipped = (positions.first - listed.first) / kPageKeys;
        return PageList<T>{pages[side] + skipped, positions.size(), ahead};
      };
      const auto weigh_values = [&] {
        if (!std::exchange(has_values, true)) {
          context.pages(kValues, listed, spare[kValues], pages[kValues]);
          if (kOnAmx<Input>) join_pages(pages[kValues], listed.size() / kPageKeys, spare[kValues], page_size(a));
        }
        weigh(a, reinterpret_cast<const Input*>(scores), height, list(kValues), partials, stride);
      };
      const Input* band = queries + first * query_stride<Input>(a);
      bool merged[kBand] = {};
      float* band_totals = totals + first * stride;
      const auto merge = [&](Int row) { merge_partials(a, band_totals + row * stride, partials + row * stride, 1); };
      // Each row chooses by its own sum between the quick softmax and the safe one, so its band changes no bit.
      if constexpr (kOnAmx<Input>) {
        with_constant<2>(ceil_div(height, kAmxRows), [&](auto tiles) {
          score_and_raise<tiles.value>(a, band, height, list(kKeys), positions.first, seen + first, scores);
        });
        weigh_values();
        for (Int row = 0; row < height; ++row) {
          store(partials + row * stride + size + kLanes, Vec{});
          if ((merged[row] = moderate(partials[row * stride + size]))) merge(row);
        }
        if (std::count(merged, merged + height, true) == height) continue;
      }
      score(a, band, height, list(kKeys), scores);
      soften<Input>(scores, height, positions, seen + first, partials + size, stride);
      weigh_values();
      for (Int row = 0; row < height; ++row)
        if (!merged[row]) merge(row);
    }
  }
  if (!divided) write_results(a, piece, totals, context.factor(kValues));
}

}  // namespace vlm
