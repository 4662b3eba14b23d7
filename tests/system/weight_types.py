"""Random data of each ggml type, and its decoding by the gguf package."""

import enum

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType


class NewType(enum.IntEnum):
    """What the gguf package does not know yet."""

    Q2_0 = 42


Q2_0 = NewType.Q2_0
gguf.GGML_QUANT_SIZES.setdefault(Q2_0, (64, 18))

FLOATS = [Type.F32, Type.F16, Type.BF16]
COMMON_TYPES = [*FLOATS, Type.Q8_0, Type.Q4_0, Type.IQ4_NL, Type.Q4_K, Type.Q5_K, Type.Q6_K]
ALL_TYPES = [
    *COMMON_TYPES,
    *(Type.Q4_1, Type.Q5_0, Type.Q5_1, Q2_0, Type.Q2_K, Type.Q3_K, Type.IQ4_XS, Type.MXFP4),
    *(Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S),
]

# Where a block's half-precision scale lies, unless it comes first.
SCALE_OFFSETS = {Type.Q2_K: 80, Type.Q3_K: 108, Type.Q6_K: 208}
# The minimum that follows the scale and centres the weights, as a multiple of the scale.
MINIMA = {Type.Q4_1: -8, Type.Q5_1: -16, Type.Q2_K: 1.5, Type.Q4_K: 8, Type.Q5_K: 16}


def block_weights(kind):
    return gguf.GGML_QUANT_SIZES[kind][0]


def dequantize(data, kind):
    if kind != Q2_0:
        return gguf.dequantize(data, kind)
    blocks = data.reshape(-1, 18)
    codes = blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3
    scales = blocks[:, :2].copy().view(np.float16)
    return (scales * (codes.reshape(-1, 64) - 1).astype(np.float32)).reshape(*data.shape[:-1], -1)


def set_scales(blocks, kind, scales):
    if kind == Type.MXFP4:
        blocks[:, 0] = 128 + np.round(np.log2(np.abs(scales[:, 0])))
    elif kind == Type.IQ1_M:  # four bits at the top of each of its last words
        words = blocks[:, 48:].view(np.uint16)
        bits = scales[:, :1].astype(np.float16).view(np.uint16)
        words[:] = words & 0x0FFF | bits >> np.arange(0, 16, 4, dtype=np.uint16) << 12
    else:
        terms = scales * [1, MINIMA[kind]] if kind in MINIMA else scales[:, :1]
        first = SCALE_OFFSETS.get(kind, 0)
        blocks[:, first : first + 2 * terms.shape[1]] = terms.astype(np.float16).view(np.uint8)


def random_weights(kind, shape, deviation, seed):
    """Data of type `kind` that uses every bit. The gguf package can encode few of the types."""
    rng = np.random.default_rng(seed)
    if kind in FLOATS:
        return gguf.quantize(rng.normal(0, deviation, shape).astype(np.float32), kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    scales = rng.uniform(0.5, 1, (len(blocks), 2)) * rng.choice([-1, 1], (len(blocks), 1))
    set_scales(blocks, kind, scales)
    set_scales(blocks, kind, scales * (deviation / dequantize(blocks[:256], kind).std()))
    return blocks.reshape(*shape[:-1], -1)
