// 8-bit floats (E4M3), which weights and the KV cache may be stored in.
#pragma once

#include "dot.h"

namespace vlm {

enum class Fp8 : uint8_t {};
enum class Fp8x2 : uint16_t {};

template <class T>
constexpr bool kIsFp8 = std::is_same_v<T, Fp8>;

// A code is widened as if it were a float16, whose exponent has another bias. This factor makes up for that.
constexpr float kFp8BiasFactor = 256;

// Clamps to the largest finite code and rounds to the nearest even. NaN stays NaN.
VLM_INLINE Bits to_fp8(Vec x) {
  const Vec size = min(abs(x), splat(448));
  const Bits bits = Bits(size);
  const Bits subnormal = Bits(size + 0x1p14f) - Bits(splat(0x1p14f));  // the addition does the rounding
  const Bits normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20;
  return (size < 0x1p-6f ? subnormal : normal) | (Bits(x != x) & 0x7F) | (Bits(x) >> 24 & 0x80);
}

VLM_INLINE void store(Fp8* to, Vec x) {
  using Codes = uint8_t __attribute__((vector_size(kLanes)));
  write(to, __builtin_convertvector(to_fp8(x), Codes));
}

// Two vectors' worth of codes, each with its sign extended to 16 bits.
VLM_INLINE Shorts extend_codes(const void* from) {
#ifdef VLM_X86
  return Shorts(VLM_X86(cvtepi8_epi16)(read<HalfRegister>(from)));
#else
  using Codes = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(read<Codes>(from), Shorts);
#endif
}

// The same codes as bfloat16, which holds each exactly.
template <bool MayBeNan>
VLM_INLINE Bits fp8_to_bfloat16(const void* from) {
  const Shorts codes = extend_codes(from), size = codes & 0x7F;
  Shorts bits = (size << 4) + 0x3C00;
#ifdef __AVX512BW__
  constexpr Shorts kSubnormals = {0, 0x3B00, 0x3B80, 0x3BC0, 0x3C00, 0x3C20, 0x3C40, 0x3C60};
  const __mmask32 subnormal = _mm512_testn_epi16_mask(Register(codes), _mm512_set1_epi16(0x78));
  bits = Shorts(_mm512_mask_permutexvar_epi16(Register(bits), subnormal, Register(codes), Register(kSubnormals)));
#else
  // Below the normal codes the bits are a concave function of the code: the least of a few lines.
  const auto least = [](Shorts a, Shorts b) { return a < b ? a : b; };
  bits = least(least(bits, (size << 5) + 0x3B80), (size << 6) + 0x3B00) + ((size == 1) & -64);
  bits &= size != 0;
#endif
  if constexpr (MayBeNan) bits |= size == 0x7F;
  return Bits(bits) | (Bits(codes) & 0x80008000);
}

// Widens a pair of vectors that hold no NaN, to 1 / kFp8BiasFactor of their values.
// No subnormal float32 arises, which Intel's CPUs are slow on.
VLM_INLINE void widen_fp8(const Fp8* from, Vec* pair) {
#ifdef VLM_X86
  const Words words = Words(extend_codes(from)) << 7 & 0xBFFF;
#else
  const Words words = Words(extend_codes(from));
#endif
  [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
#if __has_builtin(__builtin_shufflevector)
    const Halves halves[] = {__builtin_shufflevector(words, words, Lane...),
                             __builtin_shufflevector(words, words, (Lane + kLanes)...)};
#else  // GCC 11
    const Halves halves[] = {read<Halves>(&words), read<Halves>(reinterpret_cast<const Halves*>(&words) + 1)};
#endif
    VLM_UNROLL for (int v = 0; v < 2; ++v) {
#ifdef VLM_X86
      pair[v] = from_float16(halves[v]);
#else
      const Bits code = extend(halves[v]);
      const Ints magnitude = Ints(code & 0x7F);
      const Vec subnormal = __builtin_convertvector(magnitude, Vec) * 0x1p-17f;
      pair[v] = Vec(Bits(magnitude < 8 ? subnormal : Vec((magnitude << 20) + (112 << 23))) | code >> 7 << 31);
#endif
    }
  }(std::make_integer_sequence<int, kLanes>{});
}

// Decoders: the ways in which a product may read FP8 weights, which hold no NaN. `load` gives one step of a panel.
// `restore` turns a pair of sums of its products into what they would be with the weights' true values.
struct ThroughFloat16 {
  using Stored = Fp8;
  VLM_INLINE static void load(const Fp8* from, Vec* pair) { widen_fp8(from, pair); }
  VLM_INLINE static void restore(Vec* sums) { sums[0] *= kFp8BiasFactor, sums[1] *= kFp8BiasFactor; }
};

struct ToBFloat16 {
  using Stored = Fp8x2;
  VLM_INLINE static void load(const Fp8x2* from, Bits* pair) {
    pair[0] = fp8_to_bfloat16<false>(from), pair[1] = fp8_to_bfloat16<false>(from + kLanes);
  }
  VLM_INLINE static void restore(Vec*) {}
};

// From what `widen` has left in memory, for unchanged inputs.
template <class Decoder>
struct Widened : Decoder {
  VLM_INLINE static void widen(const typename Decoder::Stored* from, auto* pair) { Decoder::load(from, pair); }
  VLM_INLINE static void load(const auto* from, auto* pair) { load_pair(from, pair); }
};

#if VLM_LANES == 8 && defined(VLM_X86)
#define VLM_FP8_BY_SHIFTS

// Moves a code's bits into a float32's, in two cheap instructions a vector. That is the weight times 2^-120, so inputs
// must be multiplied by kInputFactor, and a subnormal code is a subnormal float.
struct ByShifts {
  using Stored = Fp8;
  static constexpr float kInputFactor = 0x1p96f;
  // With nonzero inputs in this range nothing overflows or underflows, so sums equal ThroughFloat16's to the bit.
  static constexpr float kSmallestInput = 0x1p-70f, kLargestInput = 0x1p31f;

  // AMD's CPUs multiply subnormals at full speed, unless the thread has asked to take them for zero.
  static bool suits_thread() { return __builtin_cpu_is("amd") && !(_mm_getcsr() & _MM_DENORMALS_ZERO_MASK); }

  VLM_INLINE static void load(const Fp8* from, Vec* pair) {
    // One multiplication picks the even codes or the odd ones, extends their signs and shifts them.
    const __m256i factors = _mm256_set_m128i(_mm_set1_epi16(0x1000), _mm_set1_epi16(0x0010));
    const Bits words = Bits(_mm256_maddubs_epi16(factors, _mm256_broadcastsi128_si256(read<__m128i>(from))));
    pair[0] = Vec(words << 16 & 0x87F00000);
    pair[1] = Vec(words & 0x87F00000);
  }

  VLM_INLINE static void restore(Vec* sums) { sums[0] *= 0x1p24f, sums[1] *= 0x1p24f, reorder(sums); }

  // `load` leaves the lanes out of order.
  VLM_INLINE static void reorder(Vec* sums) {
    const Vec a = sums[0], b = sums[1];
    sums[0] = shuffle<[](int lane) { return lane % 4 * 4 + lane / 4; }>(a, b);
    sums[1] = shuffle<[](int lane) { return lane % 4 * 4 + lane / 4 + 2; }>(a, b);
  }
};

template <>
struct Widened<ByShifts> : ByShifts {
  VLM_INLINE static void widen(const Fp8* from, Vec* pair) {
    Vec tiny[2];
    ByShifts::load(from, tiny);
    pair[0] = tiny[0] * kWeightFactor, pair[1] = tiny[1] * kWeightFactor;
  }
  VLM_INLINE static void load(const float* from, Vec* pair) { load_pair(from, pair); }
  VLM_INLINE static void restore(Vec* sums) { ThroughFloat16::restore(sums), reorder(sums); }

 private:
  static constexpr float kWeightFactor = 0x1p120f / kFp8BiasFactor;
};
#endif

}  // namespace vlm
