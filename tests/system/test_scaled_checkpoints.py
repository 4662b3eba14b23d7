"""FP8 and NVFP4 checkpoints, against transformers on the weights that PyTorch decodes from them."""

import json
import re

import numpy as np
import pytest
import torch
from checkpoints import (
    assert_exact,
    assert_typical_row_close,
    godwit_logits,
    reference,
    run_eval,
    save_shards,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXPERT = re.compile(r"\.experts\.\d+\.")
PROJECTION = re.compile(r"(self_attn\.[qkvo]_proj|in_proj_qkvz|out_proj|lm_head)\.weight")
FP8_CONFIG = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
MODELOPT_CONFIG = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}


def fp8(weight, tile=(128, 128), suffix="_scale_inv", scale_type=torch.bfloat16):
    """The stored tensors by the endings of their names, and the weights that they stand for."""
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], tile, ceil_mode=True)[0]
    scales = (largest / 448 * (1 + torch.rand(largest.shape))).to(scale_type)
    spread = scales.float().repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)
    spread = spread[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).to(E4M3)
    return {"": values, suffix: scales}, values.float() * spread


def fp8_by_row(weight):
    return fp8(weight, (1, weight.shape[1]), "_scale", torch.float32)


def fp8_by_tensor(weight):
    return fp8(weight, tuple(weight.shape), "_scale", torch.float32)


def nvfp4(weight):
    groups = weight.unflatten(1, (-1, 16))
    whole = weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / (6 * whole)).to(E4M3)
    steps = scales.float()[..., None] * whole
    codes = torch.bucketize((groups / steps).abs(), (E2M1[:7] + E2M1[1:8]) / 2) + 8 * (groups < 0)
    pairs = codes.flatten(1).to(torch.uint8)
    stored = {"": pairs[:, 0::2] | pairs[:, 1::2] << 4, "_scale": scales, "_scale_2": whole}
    return stored, (E2M1[codes] * steps).flatten(1)


def convert(folder, out, experts, dense, quantization):
    """Writes a quantised copy of a checkpoint to `out`, and returns its weights in float32."""
    torch.manual_seed(0)
    stored, decoded = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        encode = experts if EXPERT.search(name) else dense if PROJECTION.search(name) else None
        if name.startswith("mtp.") and encode is nvfp4:
            encode = fp8
        stored[name] = decoded[name] = tensor
        if encode:
            parts, decoded[name] = encode(tensor.float())
            stored |= {name + suffix: part for suffix, part in parts.items()}
            stored[name.replace(".weight", ".input_scale")] = torch.ones(())
        elif "ngram_embedding" in name:
            scale = torch.tensor([0.0123], dtype=torch.bfloat16)
            stored[name] = (tensor.float() / scale.float()).to(E4M3)
            stored[re.sub(r"shard_\d+.weight", "weight_scale", name)] = scale
            decoded[name] = stored[name].float() * scale.float()
    out.mkdir()
    save_shards(stored, out, 3)
    config = json.loads((folder / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return {name: t.float() if t.is_floating_point() else t for name, t in decoded.items()}


@pytest.mark.parametrize(
    ("base", "experts", "dense", "quantization"),
    [
        ("released-widths", fp8, None, FP8_CONFIG),
        ("released-widths", nvfp4, None, MODELOPT_CONFIG),
        ("released-widths", fp8_by_tensor, fp8_by_row, MODELOPT_CONFIG),
        # Its experts are 96 wide, so their rows end inside a tile.
        ("qwen3_next", fp8, fp8, FP8_CONFIG),
        ("qwen3_next", nvfp4, nvfp4, MODELOPT_CONFIG),
    ],
    ids=["Flash-Next-FP8", "Flash-Next-NVFP4", "coarse-scales", "Next-FP8", "Next-NVFP4"],
)
def test_logits_equal_those_of_the_decoded_weights(
    godwit, device, tmp_path, base, experts, dense, quantization
):
    model = reference(godwit, base)
    decoded = convert(model.folder, tmp_path / "small", experts, dense, quantization)
    (twin := tmp_path / "decoded").mkdir()
    (twin / "config.json").write_text((model.folder / "config.json").read_text())
    save_shards(decoded, twin, 1)
    oracle = AutoModelForCausalLM.from_pretrained(
        twin, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = oracle(torch.tensor([model.ids]), use_cache=False).logits[0].numpy()
    assert np.abs(expected - model.logits).max() > 0.01

    def logits(*options):
        return godwit_logits(
            godwit, tmp_path / "small", model.ids, tmp_path, "--device", device, *options
        )

    assert_exact(logits("--precision", "f32"), expected)
    assert_typical_row_close(logits("--chunk", 1), expected)


def without(suffix):
    return lambda parts: {key: part for key, part in parts.items() if key != suffix}


@pytest.mark.parametrize(
    ("encode", "spoil", "cause"),
    [
        (fp8, without("_scale_inv"), "need a scale"),
        (lambda weight: fp8(weight, (32, 32)), dict, "expected shape [1, 2], found [3, 8]"),
        (fp8, lambda p: p | {"_scale_inv": p["_scale_inv"] * torch.inf}, "NaN or infinite"),
        (nvfp4, without("_scale_2"), "weight_scale_2 is missing"),
        (nvfp4, lambda p: p | {"_scale": p["_scale"].float()}, "expected type F8_E4M3"),
        (nvfp4, lambda p: p | {"_scale": torch.full_like(p["_scale"], torch.nan)}, "NaN"),
    ],
)
def test_missing_or_wrong_scales_are_refused(godwit, tmp_path, encode, spoil, cause):
    def spoiled(weight):
        parts, decoded = encode(weight)
        return spoil(parts), decoded

    convert(reference(godwit, "qwen3_next").folder, tmp_path / "m", spoiled, None, MODELOPT_CONFIG)
    result = run_eval(godwit, tmp_path / "m", [1, 2, 3], tmp_path, "--device", "cpu")
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr
    assert ".mlp.experts." in result.stderr
