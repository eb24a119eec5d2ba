// The C interface, mirrored field for field by vlm/kernels/cpu/ops.py. Every field is eight bytes wide.
// The caller checks shapes; the library checks the indices that tensors hold.
#pragma once

#include <cstdint>

namespace vlm {

using Int = int64_t;

enum class Kind : Int {
  pack, lookup, linear, norm, packed_attention, paged_attention, sample, norm_heads, elementwise, experts, delta_rule
};
// The x2 and x4 formats, for matrices only, keep that many input features in a lane, for dot-product instructions.
enum class Format : Int { float32, bfloat16, float16, int8x4, bfloat16x2, fp8, fp8x2, int4x4 };
enum class Activation : Int { none, silu, gelu, gelu_tanh, quick_gelu, sigmoid };
enum class Function : Int { add, gate, soft_cap };

// What a 4-bit matrix has besides its codes; see int4.h.
struct Codebook {
  const int8_t* levels;  // what each of the 16 codes stands for
  Int columns;           // that are stored: with `order`, not as many as the input has
  const int32_t* order;  // the input feature of each column, or -1 for padding; may be null
  Int group_size;        // 16, 32, 64 or 128
  void* scales;          // packed as a matrix with one input feature for each group
  Format scale_format;
  const void* zeros;  // packed likewise, in FP8; may be null
  Int digits;         // how many bytes an input is rounded to
};

// A matrix in panels; see panels.h.
struct Matrix {
  void* data;
  Format format;
  Int out_features, in_features, gated;
  float* scales;                 // of a quantized matrix, packed as a matrix with one input feature for each group
  Int group_size, group_offset;  // as in QuantizedMatrix, with the offset less than the size
  Int rotated;                   // see int8.h; packing then chooses the scales
  Codebook codebook;             // with which `scales` has only one for each row, and may be null
};

struct Pack {
  Kind kind;
  const void* source;
  Format format;
  Int row_stride, column_stride;
  Matrix matrix;
  Int* found_nan;  // set to one if an FP8 source holds a NaN
};

struct Lookup {
  Kind kind;
  Matrix matrix;
  const int64_t* rows;
  Int count;
  float* out;
};

struct Linear {
  Kind kind;
  Matrix matrix;
  const float* bias;  // packed as a matrix with one input feature; may be null
  const float* x;
  Int rows;
  Activation activation;
  const float* residual;  // may be null
  float* out;
};

struct Projection {
  Matrix matrix;
  const float* bias;  // as in Linear
};

struct Experts {
  Kind kind;
  const Projection *up, *down;  // `count` of each, all of one shape
  Int count, chosen;
  const float* gains;  // may be null
  const float *x, *scores;
  Int rows;
  Activation activation;
  const float* residual;  // may be null
  float* out;
};

struct Elementwise {
  Kind kind;
  Function function;
  const float *x, *y;  // `y` may be null, or have one column
  Int rows, width, y_width, x_stride, y_stride;
  Activation activation;
  double factor;  // a sum's scale, or the cap
  float* out;
};

struct Norm {
  Kind kind;
  const float* x;
  Int rows, width;
  const float *scale, *shift;  // no shift makes it RMSNorm
  double eps;
  float* out;
};

struct NormHeads {
  Kind kind;
  float* qkv;
  Int tokens, query_heads, kv_heads, head_size;
  const float *query_scale, *key_scale;
  double eps;
  Int norms_values;
};

struct Attention {
  float* qkv;
  Int tokens, query_heads, kv_heads, head_size;
  const float *cos, *sin, *query_gain;  // may be null
  Int pairs;                            // that are rotated
  double scale;                         // of the scores
  Int only_queries;                     // in a row of `qkv`
  const int32_t* starts;                // each sequence's first token, then the number of tokens
  Int sequences;
  Int rounded;  // whether to multiply in bfloat16, which the library must have instructions for
  float* out;
};

struct PackedAttention {
  Kind kind;
  Attention attention;
};

// Keys and values each hold whole pages for one KV head after another; see pages.h.
struct Cache {
  void *keys, *values;
  Format format;
  Int slots, block_size;
  const float* scales;  // of an FP8 cache: [2, kv heads]
};

struct PagedAttention {
  Kind kind;
  Attention attention;
  Cache cache;
  const int64_t* slots;
  const int32_t *context_lengths, *block_tables;
  Int table_width, table_stride, window;
  const int32_t* last_visible;  // may be null
};

struct DeltaRule {
  Kind kind;
  float *x, *steps;
  Int tokens, key_heads, value_heads, key_size, value_size, taps;
  const float *convolution, *decay_rates, *time_bias, *norm_scale;
  double norm_eps;
  float* states;
  Int slots;
  const int32_t *starts, *read_slots, *write_slots;
  Int sequences;
  float* out;
};

struct Draw {
  double temperature;
  Int top_k;
  double top_p, min_p;
  uint64_t key;
};

struct Sample {
  Kind kind;
  const float* logits;
  Int rows, vocabulary;
  const Draw* draws;
  int64_t* out;
};

// GOMP_parallel, which GNU's, LLVM's and Intel's OpenMP runtimes all export.
using Parallel = void (*)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);

#pragma GCC visibility push(default)
extern "C" {

// Runs operations in order, on one thread if `parallel` is null. Returns null, or why none of them was run.
const char* vlm_run(const Kind* const* ops, Int count, Parallel parallel, Int threads);

// Frees the workspace that this thread's runs have left, if it is larger than `bytes`.
void vlm_release_workspace(Int bytes);

// The number of floats in a vector, which decides the layout of matrices and caches.
Int vlm_lanes();

// A bit for each member of `Feature` in library.py. Ask the portable library.
Int vlm_cpu_features();

// Whether this process may use the library's matrix instructions, and they agree with its vector ones.
// Call it first. True if there are none.
Int vlm_start();

// Does nothing but multiply-adds in registers, and returns how many, for measuring the machine's peak.
Int vlm_multiply_adds(Int rounds, Format weights);

// Sums floats as fast as memory gives them, for measuring its bandwidth. The last few may be left out.
float vlm_read(const float* data, Int count);
}
#pragma GCC visibility pop

}  // namespace vlm
