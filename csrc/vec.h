// The vector type, and its operations on each instruction set. CMake sets the lane and register counts.
// Only `fma` fuses: the compiler must not, or two copies of one expression could round differently.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "api.h"

#if VLM_LANES == 16 && defined(__AVX512F__)
#define VLM_X86(name) _mm512_##name
#elif VLM_LANES == 8 && defined(__AVX2__)
#define VLM_X86(name) _mm256_##name
#endif
#ifdef VLM_X86
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own header
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define VLM_INLINE __attribute__((always_inline)) inline
#define VLM_UNROLL _Pragma("GCC unroll 16")
// For a tile's inner loop. Unrolled in the source instead, it makes GCC spill sums.
#define VLM_UNROLL_FOUR _Pragma("GCC unroll 4")

namespace vlm {

constexpr Int kLanes = VLM_LANES;
constexpr Int kCacheLine = 64;
constexpr Int kNearBytes = 768;  // how far ahead to prefetch in a stream that memory limits
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using HalfRegister = long long __attribute__((vector_size(2 * kLanes)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

struct Range {
  Int first, end;

  Int size() const { return end - first; }
  Range part(Int index, Int parts) const {
    return {first + size() * index / parts, first + size() * (index + 1) / parts};
  }
};

// Calls `body` with a value of the type that `format` names.
void with_format(Format format, auto body) {
  if (format == Format::float32) body(float{});
  if (format == Format::bfloat16) body(BFloat16{});
  if (format == Format::float16) body(Float16{});
}

template <class T>
VLM_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

VLM_INLINE void write(void* to, auto value) { std::memcpy(to, &value, sizeof value); }

VLM_INLINE Vec splat(float x) { return x - Vec{}; }
VLM_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
VLM_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
VLM_INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7FFFFFFF); }

VLM_INLINE Bits lane_numbers() {
  static constexpr uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Bits>(numbers);
}

#ifdef VLM_X86

VLM_INLINE Vec fma(Vec a, Vec b, Vec c) { return VLM_X86(fmadd_ps)(a, b, c); }
VLM_INLINE Bits extend(Halves x) { return Bits(VLM_X86(cvtepu16_epi32)(HalfRegister(x))); }
VLM_INLINE Vec from_float16(Halves x) { return VLM_X86(cvtph_ps)(HalfRegister(x)); }
VLM_INLINE Halves to_float16(Vec x) { return Halves(VLM_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT)); }

#else

#ifdef __aarch64__
VLM_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
#else
VLM_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
#endif
VLM_INLINE Bits extend(Halves x) { return __builtin_convertvector(x, Bits); }

VLM_INLINE Vec from_float16(Halves x) {
  const Bits bits = extend(x), magnitude = (bits & 0x7FFF) << 13;
  const Bits finite = Bits(Vec(magnitude) * 0x1p112f);
  return Vec((magnitude >= 0x0F800000 ? magnitude | 0x7F800000 : finite) | (bits & 0x8000) << 16);
}

VLM_INLINE Halves to_float16(Vec x) {
  const Bits magnitude = Bits(abs(x));
  const Bits subnormal = Bits(abs(x) + 0.5f) - 0x3F000000;  // the addition does the rounding
  const Bits normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const Bits special = 0x7C00 | (Bits(x != x) & 0x200);
  const Bits half = abs(x) < 0x1p-14f ? subnormal : abs(x) < 0x1p16f ? normal : special;
  return __builtin_convertvector(half | (Bits(x) >> 16 & 0x8000), Halves);
}

#endif

// Rounds to the nearest even, into the low half of each lane.
VLM_INLINE Bits to_bfloat16(Vec x) {
  const Bits bits = Bits(x);
  return (x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

VLM_INLINE Vec load(const float* from) { return read<Vec>(from); }
VLM_INLINE Vec load(const BFloat16* from) { return Vec(extend(read<Halves>(from)) << 16); }
VLM_INLINE Vec load(const Float16* from) { return from_float16(read<Halves>(from)); }

VLM_INLINE void store(float* to, Vec x) { write(to, x); }
VLM_INLINE void store(BFloat16* to, Vec x) { write(to, __builtin_convertvector(to_bfloat16(x), Halves)); }
VLM_INLINE void store(Float16* to, Vec x) { write(to, to_float16(x)); }

// Stores an aligned vector without bringing its line into the caches. Other threads see it only after a full fence.
VLM_INLINE void stream(float* to, Vec x) {
#ifdef __AVX512F__
  _mm512_stream_ps(to, x);
#else
  store(to, x);
#endif
}

// Weights are stored in pairs of vectors.
constexpr Int kPair = 2 * kLanes;

template <class T>
VLM_INLINE void load_pair(const T* from, Vec* pair) {
  pair[0] = load(from);
  pair[1] = load(from + kLanes);
}

template <class T>
VLM_INLINE void store_pair(T* to, const Vec* pair) {
  store(to, pair[0]);
  store(to + kLanes, pair[1]);
}

// The two bfloat16 vectors are interleaved, so that one shift and one mask widen both.
VLM_INLINE void load_pair(const BFloat16* from, Vec* pair) {
  const Bits both = read<Bits>(from);
  pair[0] = Vec(both << 16);
  pair[1] = Vec(both & 0xFFFF0000);
}

VLM_INLINE void store_pair(BFloat16* to, const Vec* pair) {
  write(to, to_bfloat16(pair[0]) | to_bfloat16(pair[1]) << 16);
}

// These two touch no more than the `available` floats.
VLM_INLINE Vec load(const float* from, Int available, float padding = 0) {
  if (available >= kLanes) [[likely]]
    return load(from);
#ifdef __AVX512F__
  return _mm512_mask_loadu_ps(splat(padding), (1u << std::max<Int>(0, available)) - 1, from);
#else
  float lanes[kLanes];
  for (Int i = 0; i < kLanes; ++i) lanes[i] = i < available ? from[i] : padding;
  return load(lanes);
#endif
}

VLM_INLINE void store(float* to, Vec x, Int available) {
  if (available >= kLanes) [[likely]]
    return store(to, x);
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(to, (1u << std::max<Int>(0, available)) - 1, x);
#else
  float lanes[kLanes];
  store(lanes, x);
  for (Int i = 0; i < available; ++i) to[i] = lanes[i];
#endif
}

// Combines groups of four lanes, then the four lanes that are left.
VLM_INLINE float reduce(Vec x, auto combine) {
  using Four = float __attribute__((vector_size(16), may_alias));
  const Four* groups = reinterpret_cast<const Four*>(&x);
  Four four = groups[0];
  VLM_UNROLL for (int i = 1; i < kLanes / 4; ++i) four = combine(four, groups[i]);
  four = combine(four, Four{four[2], four[3], four[2], four[3]});
  return combine(four[0], four[1]);
}

VLM_INLINE float sum(Vec x) {
  return reduce(x, [](auto a, auto b) { return a + b; });
}
VLM_INLINE float max(Vec x) {
  return reduce(x, [](auto a, auto b) { return a > b ? a : b; });
}

// The lanes of `a` then `b` that pick(0), pick(1) and so on name.
template <auto pick, class V>
VLM_INLINE V shuffle(V a, V b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
#if __has_builtin(__builtin_shufflevector)
    return __builtin_shufflevector(a, b, pick(Lane)...);
#else  // GCC 11
    return __builtin_shuffle(a, b, decltype(a < b){pick(Lane)...});
#endif
  }(std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// Transposes as many vectors as each has lanes, by perfect shuffles.
template <class V, int N>
VLM_INLINE void transpose(V (&square)[N]) {
  VLM_UNROLL for (int round = 1; round < N; round *= 2) {
    V next[N];
    VLM_UNROLL for (int i = 0; i < N / 2; ++i) {
      next[2 * i] = shuffle<[](int lane) { return lane / 2 + lane % 2 * N; }>(square[i], square[i + N / 2]);
      next[2 * i + 1] = shuffle<[](int lane) { return (lane + N) / 2 + lane % 2 * N; }>(square[i], square[i + N / 2]);
    }
    VLM_UNROLL for (int i = 0; i < N; ++i) square[i] = next[i];
  }
}

enum CacheLevel { kL2 = 2, kL1 = 3 };

// Asks for the line `bytes` past `base`, which need not be inside any array.
template <CacheLevel Level = kL1>
VLM_INLINE void prefetch(const void* base, Int bytes = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0, Level);
}

}  // namespace vlm
