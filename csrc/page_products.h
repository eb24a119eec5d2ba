// Attention's two matrix products: queries by pages of keys, and weights by pages of values.
// `Input` is float, or BFloat16x2 for dot-product instructions. A row's sums do not depend on the other rows.
#pragma once

#include "pages.h"
#include "prefetcher.h"
#include "tile.h"

namespace vlm {

constexpr Int kChunkKeys = 256, kChunkPages = kChunkKeys / kPageKeys;
constexpr Int kKeyStep = std::max(kPageKeys, kPair);  // keys are taken in multiples of this
constexpr Int kScoreStride = kChunkKeys + 16;         // an odd number of lines, so rows fall in different cache sets

template <class Input>
constexpr bool kOnAmx = kAmx && std::is_same_v<Input, BFloat16x2>;

// On AMX it is an odd number of lines too.
template <class Input>
Int query_stride(const Attention& a) {
  return kOnAmx<Input> ? padded_size(a) / 2 | kLanes : padded_size(a);
}

struct Listed {
  const void* const* list;

  const void* operator()(Int i) const { return list[i]; }
};

// The products report their work to `ahead`, in units of this many elements of the pages.
constexpr Int kWorkElements = 128;

template <class T>
struct PageList {
  const T* const* pages;
  Int keys;
  Prefetcher<Listed>& ahead;
};

// A vector of each step of `from`, which are `stride` apart, for each column of the tile.
template <class Input, class T, int Rows, int Vectors>
VLM_INLINE void add_step(Tile<Rows, Vectors>& tile, const Input* x, Int x_stride, const T* const* from, Int stride,
                         Int k) {
  const auto add = [&](Int term, auto fetch) __attribute__((always_inline)) {
    decltype(fetch(*from)) vectors[Vectors];
    VLM_UNROLL for (int v = 0; v < Vectors; ++v) vectors[v] = fetch(from[v] + k * stride);
    tile.add(x + term, x_stride, vectors);
  };
  if constexpr (kTerms<T> == 1) {
    add(k, [](const T* at) { return load(at); });
  } else if constexpr (std::is_same_v<Input, BFloat16x2>) {
    add(k, [](const T* at) { return read<Bits>(at); });
  } else {
    add(2 * k, [](const T* at) { return Vec(read<Bits>(at) << 16); });
    asm volatile("" ::: "memory");  // reading them again is cheaper than keeping them, which spills sums
    add(2 * k + 1, [](const T* at) { return Vec(read<Bits>(at) & 0xFFFF0000); });
  }
}

// A short tile is bound by memory, and prefetches as it goes. A tall one keeps its loop tight.
template <int Rows>
constexpr bool kShort = Rows <= kTileRows / 2;

template <int Rows, int Vectors, class Input, class T>
[[gnu::noinline]] void score_tile(const Input* queries, Int stride, Int head_size, const PageList<T>& keys, Int first,
                                  float* scores) {
  const Int steps = ceil_div(head_size, kTerms<T>), run = kShort<Rows> ? kPageKeys : steps;
  const T* from[Vectors];
  VLM_UNROLL for (int v = 0; v < Vectors; ++v) {
    const size_t key = first + v * kLanes;
    from[v] = keys.pages[key / kPageKeys] + key % kPageKeys * kTerms<T>;
  }
  Tile<Rows, Vectors> tile{};
  for (Int start = 0; start < steps; start += run) {
    keys.ahead.after(Vectors * kLanes * run * kTerms<T> / kWorkElements);
    const Int end = std::min(steps, start + run);
    VLM_UNROLL_FOUR for (Int k = start; k < end; ++k) add_step(tile, queries, stride, from, kPageKeys * kTerms<T>, k);
  }
  tile.each([&](Vec sum, int row, int v) { store(scores + row * kScoreStride + first + v * kLanes, sum); });
}

template <int Rows, int Vectors, class Input, class T>
[[gnu::noinline]] void weigh_tile(const Input* weights, Int size, const PageList<T>& values, Int first, float* out,
                                  Int out_stride) {
  constexpr Int kPageInputs = std::is_same_v<Input, float> ? kPageKeys : kPageKeys / 2;
  constexpr Int kPageWork = Vectors * kLanes * kPageKeys / kWorkElements;
  const Int pages = values.keys / kPageKeys;
  if constexpr (!kShort<Rows>) values.ahead.after(pages * kPageWork);
  Tile<Rows, Vectors> tile{};
  for (Int page = 0; page < pages; ++page, weights += kPageInputs) {
    const T* from[Vectors];
    VLM_UNROLL for (int v = 0; v < Vectors; ++v) from[v] = values.pages[page] + (first + v * kLanes) * kTerms<T>;
    if constexpr (kShort<Rows>) values.ahead.after(kPageWork);
    VLM_UNROLL_FOUR for (Int k = 0; k < kPageKeys / kTerms<T>; ++k)
        add_step(tile, weights, kScoreStride, from, size * kTerms<T>, k);
  }
  tile.each([&](Vec sum, int row, int v) { store(out + row * out_stride + first + v * kLanes, sum); });
}

// Covers a result with calls to body(row, height, column, vectors). Few rows need wider tiles, or their sums stall.
VLM_INLINE void each_tile(Int rows, Int columns, auto body) {
  const auto cover = [&]<int MaxRows, int MaxPairs>() {
    in_pieces<MaxPairs>(columns / kPair, [&](Int pair, auto pairs) {
      const std::integral_constant<int, 2 * pairs.value> vectors;
      in_pieces<MaxRows>(rows, [&](Int row, auto height) { body(row, height, pair * kPair, vectors); });
    });
  };
  rows <= 3 ? cover.template operator()<3, 2>() : cover.template operator()<kTileRows, kTileVectors / 2>();
}

// Leaves the scores of two pages in the tiles of sums. Calls between(step) for the vector units' work.
template <int RowTiles, class T>
VLM_INLINE void score_on_amx(const Attention& a, const BFloat16x2* queries, const PageList<T>& keys, Int first,
                             auto between) {
  const AmxSums<BFloat16x2, RowTiles> sums;
  const T* const* pages = keys.pages + first / kPageKeys;
  const Int apart = reinterpret_cast<intptr_t>(pages[1]) - reinterpret_cast<intptr_t>(pages[0]);
  const Int size = padded_size(a), row_bytes = 4 * query_stride<BFloat16x2>(a);
  sums.zero();
  for (Int d = 0; d < size; d += kPair) {
    sums.template add<kL1, kL2>({queries + d / 2, kAmxRows * row_bytes, row_bytes},
                                {pages[0] + d * kPageKeys, apart, kCacheLine});
    keys.ahead.after(2 * kPageKeys * kPair / kWorkElements);
    between(d / kPair);
  }
}

// Writes rows of scores, kScoreStride apart.
template <class Input, class T>
void score(const Attention& a, const Input* queries, Int rows, const PageList<T>& keys, float* scores) {
  const Int stride = query_stride<Input>(a), head_size = a.head_size;
  if constexpr (kOnAmx<Input>) {
    with_constant<2>(ceil_div(rows, kAmxRows), [&](auto height) {
      for (Int key = 0; key < keys.keys; key += kPair) {
        score_on_amx<height.value>(a, queries, keys, key, [](Int) {});
        AmxSums<Input, height.value>::store(scores + key, kScoreStride);
      }
    });
  } else {
    each_tile(rows, keys.keys, [&](Int row, auto height, Int key, auto vectors) {
      score_tile<height.value, vectors.value>(queries + row * stride, stride, head_size, keys, key,
                                              scores + row * kScoreStride);
    });
  }
}

// Writes each row's weighted sum of values. On AMX, a vector that adds up to the weights' sum follows that, and each
// odd page must follow the even one before it in memory.
template <class Input, class T>
void weigh(const Attention& a, const Input* weights, Int rows, const PageList<T>& values, float* out, Int out_stride) {
  const Int size = padded_size(a);
  if constexpr (kOnAmx<Input>) {
    with_constant<2>(ceil_div(rows, kAmxRows), [&](auto height) {
      const Bits shares = interleave_rounded(splat(1.0f / kLanes), splat(1.0f / kLanes));
      const AmxSums<Input, height.value> sums;
      const auto tiles_at = [&](Int page) {
        return TilePair{weights + page * kPageKeys / 2, 4 * kAmxRows * kScoreStride, 4 * kScoreStride};
      };
      const Int pages = values.keys / kPageKeys, columns = round_up(a.head_size, kLanes);
      for (Int d = 0; d + kPair <= columns; d += kPair) {
        sums.zero();
        for (Int page = 0; page < pages; page += 2) {
          sums.template add<kL1, kL2>(tiles_at(page), {values.pages[page] + 2 * d, kCacheLine, 4 * size});
          values.ahead.after(2 * kPageKeys * kPair / kWorkElements);
        }
        sums.store(out + d, out_stride);
      }
      // The last pair of tiles is the head's odd vector, if it has one, and the weights' sum.
      const bool odd = columns < size;
      sums.zero();
      load_tile<7>(&shares, 0);
      for (Int page = 0; page < pages; page += 2) {
        const TilePair x = tiles_at(page);
        load_tile<4>(x.first, x.stride), multiply_tiles<Input, 1, 4, 7>();
        if (height == 2) load_tile<5>(x.second(), x.stride), multiply_tiles<Input, 3, 5, 7>();
        if (!odd) continue;
        load_tile<6, kL2>(values.pages[page] + 2 * (size - kPair), 4 * size), multiply_tiles<Input, 0, 4, 6>();
        if (height == 2) multiply_tiles<Input, 2, 5, 6>();
        values.ahead.after(2 * kPageKeys * kPair / kWorkElements);
      }
      float* lower = out + kAmxRows * out_stride;
      store_tile<1>(out + size, 4 * out_stride);
      if (height == 2) store_tile<3>(lower + size, 4 * out_stride);
      if (odd) store_tile<0>(out + size - kPair, 4 * out_stride);
      if (odd && height == 2) store_tile<2>(lower + size - kPair, 4 * out_stride);
    });
  } else {
    // Heads of 72 and 80, which many towers have, fill five of AVX-512's vectors. The sixth is left as it is.
    if constexpr (kLanes == 16) {
      if (rows % kTileRows == 0 && ceil_div(a.head_size, kLanes) == 5) {
        for (Int row = 0; row < rows; row += kTileRows)
          weigh_tile<kTileRows, 3>(weights + row * kScoreStride, size, values, 0, out + row * out_stride, out_stride);
        for (Int row = 0; row < rows; row += kTileRows)
          weigh_tile<kTileRows, 2>(weights + row * kScoreStride, size, values, 48, out + row * out_stride, out_stride);
        return;
      }
    }
    each_tile(rows, size, [&](Int row, auto height, Int d, auto vectors) {
      weigh_tile<height.value, vectors.value>(weights + row * kScoreStride, size, values, d, out + row * out_stride,
                                              out_stride);
    });
  }
}

}  // namespace vlm
