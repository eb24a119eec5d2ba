// Elementary functions of vectors, good to float32 rounding unless they say otherwise.
#pragma once

#include "dot.h"

namespace vlm {

constexpr float kLog2E = 1.44269504089f;

// Coefficients go from the highest power to the constant.
VLM_INLINE Vec polynomial(Vec x, float highest, auto... rest) {
  Vec y = splat(highest);
  ((y = fma(y, x, splat(rest))), ...);
  return y;
}

// For x up to 128. Results under 2^-100 become zero, which keeps slow subnormals out of later products.
VLM_INLINE Vec exp2(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the biased integer part in the low bits
  const Vec rounded = x + kRounder, fraction = x - (rounded - kRounder);
  const Vec power =
      polynomial(fraction, 0.00132647272f, 0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f);
  return x < -100.0f ? Vec{} : power * Vec(Bits(rounded) << 23);
}

// The same for x up to zero, good only to a tenth of bfloat16's rounding.
VLM_INLINE Vec rough_exp2(Vec x) {
#ifdef __AVX512DQ__
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Vec power = polynomial(fraction, 0.0770671f, 0.2276450f, 0.6951168f, 1.0f);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-100), _CMP_NLT_UQ), power, x);
#else
  return exp2(x);
#endif
}

constexpr float kFixedPoint = -256;

// exp2(x / kFixedPoint) of two vectors, as bfloat16, one after the other. The RMS error is 0.22%, and the worst 0.7%.
// Results stop at 2^-125, and from 2^127 they mean nothing. A NaN gives one of the largest, hence the negative factor.
// It uses integers because a core's second multiplier rests while tiles are multiplied.
VLM_INLINE Words fixed_exp2(Vec first, Vec second) {
#ifdef __AVX512BW__
  const Register packed = _mm512_packs_epi32(_mm512_cvtps_epi32(first), _mm512_cvtps_epi32(second));
  Shorts x = Shorts(shuffle<[](int lane) { return lane % 4 * 2 + lane / 4; }>(packed, packed));
#else
  Shorts x;
  for (int i = 0; i < kPair; ++i) {
    const float each = (i < kLanes ? first : second)[i % kLanes];
    x[i] = each > -32768 && each < 0x1p31f ? int16_t(__builtin_rintf(std::min(each, 32767.0f))) : -32768;
  }
#endif
  x = x < 32000 ? x : 32000;
  // Read as a float's bits, a fixed-point number joins the powers of two by straight lines. These are their excess.
  static constexpr uint16_t excess[32] = {1,  4,  6,  9,  11, 13, 15, 16, 18, 19, 20, 20, 21, 21, 21, 22,
                                          21, 21, 21, 20, 19, 18, 17, 16, 14, 13, 11, 9, 7, 5, 3, 1};
#ifdef __AVX512BW__
  const Words bias = Words(_mm512_permutexvar_epi16(Register(x >> 3), Register((127 << 8) - read<Words>(excess))));
#else
  Words bias;
  for (int i = 0; i < kPair; ++i) bias[i] = (127 << 8) - excess[x[i] >> 3 & 31];
#endif
  return (bias - Words(x)) >> 1;
}

// x * sigmoid(gate)
VLM_INLINE Vec swish(Vec x, Vec gate) { return x / (1.0f + exp2(min(splat(128), gate * -kLog2E))); }

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun.
VLM_INLINE Vec gelu(Vec x) {
  const Vec z = abs(x) * 0.70710678119f, t = 1.0f / polynomial(z, 0.3275911f, 1.0f);
  const Vec series = polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
  const Vec tail = 0.5f * t * series * exp2(z * z * -kLog2E);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// Near zero the exponential form would lose its digits, so the series of Cephes' tanhf is used there.
VLM_INLINE Vec tanh(Vec x) {
  const Vec series =
      polynomial(x * x, -5.70498872745e-3f, 2.06390887954e-2f, -5.37397155531e-2f, 0.133314422036f, -0.333332819422f);
  return abs(x) < 0.625f ? fma(series, x * x * x, x) : swish(splat(2), 2.0f * x) - 1.0f;
}

VLM_INLINE Vec activate(Vec x, Activation activation) {
  if (activation == Activation::none) return x;
  switch (activation) {
    case Activation::silu: return swish(x, x);
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return swish(x, x * polynomial(x * x, 0.0713548162726f, 1.59576912161f));
    case Activation::quick_gelu: return swish(x, x * 1.702f);
    case Activation::sigmoid: return swish(splat(1), x);
    default: return x;
  }
}

}  // namespace vlm
