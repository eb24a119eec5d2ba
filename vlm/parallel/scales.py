"""The many names that checkpoints give their scales."""

# Values are multiplied by each of these, even by `weight_scale_inv`.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight")
# What a quantized module may have beside its `weight`, or in its place.
QUANTIZED_LEAVES = (
    *WEIGHT_SCALES,
    *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale"),
    "weight_scale_2",  # ModelOpt
    *("qweight", "qzeros", "scales", "g_idx"),  # AWQ and GPTQ
)
# The names of the keys' scale, then of the values'.
KV_SCALES = [
    (f"{x}_scale", f"{x}_proj.output_scale", f"{x}_proj.{x}_scale", f"{x}_fake_quantizer.qscale_act", "kv_scale")
    for x in "kv"
]
# These may go unread: activations never use a stored scale, and the KV cache does only if it is FP8.
OPTIONAL_SCALES = (
    *("input_scale", "input_global_scale", "activation_scale", "qscale_act", "output_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
    # llm-compressor may save these for symmetric schemes too, where they are zero.
    *("input_zero_point", "q_zero_point", "k_zero_point", "v_zero_point"),
)
