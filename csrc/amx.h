// Intel's matrix instructions. Eight tile registers hold sixteen rows of 64 bytes each, and one instruction adds the
// product of two tiles to a third. A row's sums depend on no other row. Test builds emulate the instructions.
#pragma once

#include <type_traits>

#include "dot.h"

namespace vlm {

#ifdef VLM_AMX
constexpr bool kAmx = true;
#else
constexpr bool kAmx = false;
#endif

// Other cores read memory fastest in several streams, each prefetched. Zen 4 and 5, which alone default to this
// level, do in one stream that is left to their own prefetcher.
constexpr bool kOneStream = kBFloat16Dot && !kAmx;

constexpr Int kAmxRows = 16;   // in a tile of inputs or of sums
constexpr Int kAmxSteps = 16;  // rows in a tile of weights

// Not __AMX_TILE__, which older versions of Clang spell in another way.
#if defined(VLM_AMX) && defined(__AVX512F__)
#define VLM_AMX_HARDWARE

// Held by each thread while it runs operations. PyTorch's own kernels give the tiles other shapes.
struct AmxScope {
  AmxScope() {
    struct alignas(kCacheLine) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    std::fill_n(shapes.bytes, 8, kCacheLine), std::fill_n(shapes.rows, 8, kAmxRows);
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~AmxScope() { asm volatile("tilerelease"); }
};

// GCC's intrinsics take no template argument for a tile, and do not say that they touch memory.
template <int T>
VLM_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(T));
}

template <int T, CacheLevel Keep = kL1>
VLM_INLINE void load_tile(const void* from, Int stride) {
  if constexpr (Keep == kL1) asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(T) : "memory");
  if constexpr (Keep == kL2) asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(T) : "memory");
}

template <int T>
VLM_INLINE void store_tile(void* to, Int stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(T) : "memory");
}

template <class Input, int Sums, int X, int Weights>
VLM_INLINE void multiply_tiles() {
  if constexpr (std::is_same_v<Input, Int8x4>) {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(X), "i"(Weights));
  } else if constexpr (std::is_same_v<Input, SignedInt8x4>) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(X), "i"(Weights));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(X), "i"(Weights));
  }
}

#else

struct AmxScope {
  AmxScope() {}
};

inline thread_local Bits emulated_tiles[8][kAmxRows];

template <int T>
void zero_tile() {
  std::fill_n(emulated_tiles[T], kAmxRows, Bits{});
}

template <int T, CacheLevel = kL1>
void load_tile(const void* from, Int stride) {
  for (Int row = 0; row < kAmxRows; ++row)
    emulated_tiles[T][row] = read<Bits>(static_cast<const char*>(from) + row * stride);
}

template <int T>
void store_tile(void* to, Int stride) {
  for (Int row = 0; row < kAmxRows; ++row) write(static_cast<char*>(to) + row * stride, emulated_tiles[T][row]);
}

template <class Input, int Sums, int X, int Weights>
[[gnu::noinline]] void multiply_tiles() {
  constexpr bool kSigned = std::is_same_v<Input, SignedInt8x4>;
  using Lane = std::conditional_t<kSigned, Int8x4, Input>;
  using Sum = std::conditional_t<std::is_same_v<Lane, Int8x4>, Ints, Vec>;
  for (Int row = 0; row < kAmxRows; ++row) {
    Sum sum{};
    for (Int k = 0; k < kAmxSteps; ++k) {
      const auto x = splat(Lane(emulated_tiles[X][row][k]));
      sum = fma(x, decltype(x)(emulated_tiles[Weights][k] ^ kSigned * 0x80808080u), sum);
      if constexpr (kSigned) sum -= fma(x, Bytes{} + int8_t(-128), Ints{});
    }
    emulated_tiles[Sums][row] = Bits(Sum(emulated_tiles[Sums][row]) + sum);
  }
}

#endif

// Where a pair of tiles lies in memory. All distances are in bytes.
struct TilePair {
  const void* first;
  Int apart, stride;  // from the first tile to the second, and from row to row

  const void* second() const { return static_cast<const char*>(first) + apart; }
};

// Sums for one or two tiles of input rows and two vectors of outputs, so that each loaded tile is used twice.
template <class Input, int RowTiles>
struct AmxSums {
  VLM_INLINE static void zero() {
    zero_tile<0>(), zero_tile<1>();
    if constexpr (RowTiles == 2) zero_tile<2>(), zero_tile<3>();
  }

  // `stride` is in floats.
  VLM_INLINE static void load(const float* from, Int stride) {
    load_tile<0>(from, 4 * stride), load_tile<1>(from + kLanes, 4 * stride);
    from += kAmxRows * stride;
    if constexpr (RowTiles == 2) load_tile<2>(from, 4 * stride), load_tile<3>(from + kLanes, 4 * stride);
  }

  VLM_INLINE static void store(float* to, Int stride) {
    store_tile<0>(to, 4 * stride), store_tile<1>(to + kLanes, 4 * stride);
    to += kAmxRows * stride;
    if constexpr (RowTiles == 2) store_tile<2>(to, 4 * stride), store_tile<3>(to + kLanes, 4 * stride);
  }

  // A side that is only kept in the L2 cache leaves the L1 cache to the other.
  template <CacheLevel KeepX, CacheLevel KeepWeights>
  VLM_INLINE static void add(TilePair x, TilePair weights) {
    load_tile<4, KeepX>(x.first, x.stride);
    load_tile<6, KeepWeights>(weights.first, weights.stride);
    multiply_tiles<Input, 0, 4, 6>();
    load_tile<7, KeepWeights>(weights.second(), weights.stride);
    multiply_tiles<Input, 1, 4, 7>();
    if constexpr (RowTiles == 2) {
      load_tile<5, KeepX>(x.second(), x.stride);
      multiply_tiles<Input, 2, 5, 6>();
      multiply_tiles<Input, 3, 5, 7>();
    }
  }
};

}  // namespace vlm
