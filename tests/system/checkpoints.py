"""Small random checkpoints in the released layouts, with the logits that transformers gives them.

Making one imports torch, which is slow, so each is kept under a digest of what it depends on.
"""

import dataclasses
import fcntl
import hashlib
import importlib.metadata
import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

END_OF_TEXT = 500

# Head sizes are the real models', since kernels are chosen by them.
LLAMA = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100_000,
    "tie_word_embeddings": False,
    "eos_token_id": END_OF_TEXT,
}
QWEN3 = LLAMA | {"model_type": "qwen3", "head_dim": 128, "rms_norm_eps": 1e-6}
PARTIAL_ROPE = {
    "rope_type": "default",
    "rope_theta": 10_000_000,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}
QWEN3_5 = {key: value for key, value in QWEN3.items() if key != "rope_theta"} | {
    "model_type": "qwen3_5",
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "head_dim": 256,
    "rope_parameters": PARTIAL_ROPE,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    # Two key heads of three value heads each, so that a wrong head order shows.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
QWEN3_5_MOE = QWEN3_5 | {
    "model_type": "qwen3_5_moe",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 128,
}
QWEN3_NEXT = QWEN3_5_MOE | {
    "model_type": "qwen3_next",
    "num_hidden_layers": 2,
    "moe_intermediate_size": 96,
    "rope_parameters": {key: value for key, value in PARTIAL_ROPE.items() if "mrope" not in key},
}
QWEN4_EXP = QWEN3_5_MOE | {
    "model_type": "qwen4_exp",
    "hc_count": 4,
    "hc_lowrank": 64,
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 48,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [3],
    "ple_embed_dim": 256,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 4,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 12,  # more than ten, so that sorting them as text goes wrong
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    config: dict
    tokens: int = 141
    dtype: str = "bfloat16"
    shards: int = 1
    stacked_experts: bool = True
    draft_head: bool = False  # of a qwen4_exp model; transformers ignores it
    # Factors for the tensors whose names hold the key.
    scales: dict = dataclasses.field(default_factory=dict)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
TWO_LAYERS = {"num_hidden_layers": 2, "ple_layer_ids": [1]}
ARCHITECTURES = {
    "llama": Recipe(LLAMA),
    "qwen3": Recipe(QWEN3),
    "qwen3_5": Recipe(QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": Recipe(QWEN3_5_MOE),
    "qwen4_exp": Recipe(QWEN4_EXP, shards=3),
    "qwen3_next": Recipe(QWEN3_NEXT, stacked_experts=False),
}
ROPE_SCALINGS = {
    "llama3-rope": Recipe(LLAMA | {"rope_scaling": LLAMA3}, dtype="float16"),
    "linear-rope": Recipe(LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "qwen3-yarn": Recipe(QWEN3 | {"rope_scaling": YARN}, dtype="float32", shards=2),
    "qwen4-yarn": Recipe(QWEN4_EXP | TWO_LAYERS | {"rope_parameters": PARTIAL_ROPE | YARN}),
}
RECIPES = {
    **ARCHITECTURES,
    **ROPE_SCALINGS,
    # The sizes of Qwen3.8-Flash-Next that are no multiple of 256, or no power of two.
    "awkward-sizes": Recipe(
        QWEN4_EXP
        | TWO_LAYERS
        | {
            "vocab_size": 515,
            "num_attention_heads": 24,
            "num_experts": 12,
            "num_experts_per_tok": 10,
            "moe_intermediate_size": 640,
            "shared_expert_intermediate_size": 640,
            "hc_lowrank": 320,
            "heads_per_ngram": 8,
            "ple_embed_dim": 2560,
        }
    ),
    "512-experts": Recipe(
        QWEN3_5_MOE
        | {"num_hidden_layers": 2, "num_experts": 512, "num_experts_per_tok": 10}
        | {"moe_intermediate_size": 32}
    ),
    "separate-experts": Recipe(QWEN3_5_MOE | {"num_hidden_layers": 2}, stacked_experts=False),
    "other-switches": Recipe(
        QWEN4_EXP
        | TWO_LAYERS
        | {"norm_topk_prob": False, "output_gate_type": "silu", "ngram_size": 4}
        | {"heads_per_ngram": 2, "ple_embed_dim": 384, "indexer_compress_ratio": 8}
    ),
    # The real budget starts to drop blocks at the 2,052nd token.
    "full-budget": Recipe(
        QWEN4_EXP | TWO_LAYERS | {"indexer_budget": 2048, "moe_intermediate_size": 64}, tokens=2203
    ),
    # Expert activations pass 65,504, the largest half.
    "huge-activations": Recipe(
        QWEN3_5_MOE | {"num_hidden_layers": 2},
        scales={"gate_proj": 256, "up_proj": 256, "down_proj": 1 / 256},
    ),
}
# What tests of the released files quantise. As in Flash-Next, some rows are 160, 320 or 640 long.
WIDTHS = QWEN4_EXP | TWO_LAYERS | {"hc_lowrank": 320, "heads_per_ngram": 2, "ple_embed_dim": 640}
TO_QUANTIZE = {
    "released-widths": Recipe(
        WIDTHS | {"num_experts": 4, "moe_intermediate_size": 640, "mtp_num_hidden_layers": 1},
        tokens=70,
        stacked_experts=False,
        draft_head=True,
    ),
    "256-experts": Recipe(
        WIDTHS | {"num_experts": 256, "num_experts_per_tok": 10, "moe_intermediate_size": 64},
        tokens=70,
    ),
}


@dataclasses.dataclass(frozen=True)
class Reference:
    """A checkpoint folder that also holds expected.safetensors."""

    folder: Path

    def expected(self, name):
        with safetensors.safe_open(self.folder / "expected.safetensors", "numpy") as tensors:
            return tensors.get_tensor(name)

    @property
    def ids(self):
        return self.expected("input_ids").tolist()

    @property
    def logits(self):
        return self.expected("logits")


def cached(folder, inputs, make):
    """`folder` with a digest of `inputs` added to its name, after `make` has filled it once."""
    digest = hashlib.sha256(repr((inputs, importlib.metadata.version("transformers"))).encode())
    finished = folder.with_name(f"{folder.name}-{digest.hexdigest()[:12]}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_name(folder.name + ".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.is_dir():
            for stale in [folder, *folder.parent.glob(f"{folder.name}-{'[0-9a-f]' * 12}")]:
                shutil.rmtree(stale, ignore_errors=True)
            folder.mkdir()
            make(folder)
            folder.rename(finished)
    return finished


def cache_folder(godwit):
    return godwit.parent / "test-models"


def reference(godwit, name):
    """The checkpoint of the recipe `name`, kept in the build folder."""
    recipe = (RECIPES | TO_QUANTIZE)[name]
    inputs = (recipe, Path(__file__).read_text())
    return Reference(cached(cache_folder(godwit) / name, inputs, lambda out: make(recipe, out)))


def independent_reference(godwit, shared, name, arguments):
    """A checkpoint from a maker that is not part of the repository."""
    tool = shared / "tools" / "make_checkpoint.py"
    if not tool.is_file():
        pytest.skip(f"{tool} is absent")
    command = [sys.executable, tool, *arguments, "--out"]
    folder = cached(
        cache_folder(godwit) / f"independent-{name}",
        (arguments, tool.read_text()),
        lambda out: subprocess.run([*command, out], check=True),
    )
    return Reference(folder)


def random_values(name, shape, config):
    """Values under which no gate, norm or decay is idle."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith("A_log"):
        return np.log(np.geomspace(0.005, 4, shape[0]))
    if name.endswith("dt_bias"):
        return rng.uniform(-2, 1, shape)
    if len(shape) == 1:
        is_offset = "linear_conv_kernel_dim" in config and "linear_attn" not in name
        return rng.uniform(0.6, 1.4, shape) - is_offset
    values = rng.standard_normal(shape, np.float32)
    if "ngram_embedding" in name:
        return values
    if "index_qk_proj" in name:
        # With opposite heads, one of them is positive: no block scores zero, so none ties.
        heads = values.reshape(-1, config["indexer_head_dim"], shape[1])
        heads[-2] = -heads[0]
    gain = 3 if "hyper_connection" in name or "embed_tokens" in name else 1
    return values * (gain / shape[-1] ** 0.5)


def released_layout(name, tensor, recipe):
    """The tensors that a released checkpoint holds in place of one of transformers' own."""
    if name.endswith("ngram_embedding.weight"):
        shards = tensor.chunk(recipe.config["split_ngram_parts"])
        return {name.replace(".weight", f".shard_{i}.weight"): t for i, t in enumerate(shards)}
    if ".experts." in name and not recipe.stacked_experts:
        group, kind = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        return {
            f"{group}.{index}.{part}.weight": rows
            for index, expert in enumerate(tensor)
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True)
        }
    return {name: tensor}


def add_draft_head(tensors, config):
    """A head made of the trunk's last layer and final mixer, with random projections."""
    import torch

    last = f"model.language_model.layers.{config['num_hidden_layers'] - 1}."
    for name, tensor in list(tensors.items()):
        if name.startswith(last):
            tensors[name.replace(last, "mtp.layers.0.")] = tensor
        elif "hyper_connection_mixer" in name:
            tensors[name.replace("model.language_model.", "mtp.")] = tensor
    width = config["hidden_size"]
    for part, streams in [("embedding", 1), ("hidden", config["hc_count"])]:
        for name, shape in [("fc", (width, width)), ("pre_fc_norm", (streams * width,))]:
            values = random_values(f"{name}_{part}", shape, config)
            tensors[f"mtp.{name}_{part}.weight"] = torch.from_numpy(values).bfloat16()


def save_shards(tensors, folder, count):
    from safetensors.torch import save_file

    if count == 1:
        save_file(tensors, folder / "model.safetensors")
        return
    files = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    weight_map = {name: files[i % count] for i, name in enumerate(tensors)}
    for file in files:
        save_file({k: v for k, v in tensors.items() if weight_map[k] == file}, folder / file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def make(recipe, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = text = recipe.config
    prefix = "model."
    if "linear_conv_kernel_dim" in text and text["model_type"] != "qwen3_next":
        text = text | {"model_type": text["model_type"] + "_text"}
        config = {key: config[key] for key in ("model_type", "tie_word_embeddings")}
        config["text_config"] = text
        prefix = "model.language_model."
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    blank = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(text))))
    tensors = {}
    for name, initial in blank.state_dict().items():
        if name == "lm_head.weight" and text["tie_word_embeddings"]:
            continue
        tensor = initial
        if initial.is_floating_point():
            scale = next((factor for key, factor in recipe.scales.items() if key in name), 1)
            values = random_values(name, tuple(initial.shape), text) * scale
            tensor = torch.from_numpy(values).to(getattr(torch, recipe.dtype))
        tensors |= released_layout(name.replace("model.", prefix, 1), tensor, recipe)
    if recipe.draft_head:
        add_draft_head(tensors, text)
    save_shards({name: tensor.clone() for name, tensor in tensors.items()}, folder, recipe.shards)

    ids = np.random.default_rng(1).integers(text["vocab_size"], size=recipe.tokens)
    ids[[0, 9, 25, 26, 38, 40]] = END_OF_TEXT  # first, alone, doubled, at chunk ends, one apart
    model, problems = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(problems.values()), problems
    expected = {"input_ids": ids, "largest_activation": np.zeros(1, np.float32)}

    def note_activation(_module, inputs):
        largest = expected["largest_activation"]
        largest[0] = max(largest[0], inputs[0].abs().max().item())

    for name, module in model.named_modules():
        if name.endswith("down_proj"):
            module.register_forward_pre_hook(note_activation)
    with torch.no_grad():
        expected["logits"] = model(torch.from_numpy(ids)[None], use_cache=False).logits[0].numpy()
    safetensors.numpy.save_file(expected, folder / "expected.safetensors")


def run_eval(godwit, model, ids, scratch, *options, **popen):
    """Runs `godwit eval` on token ids, as one window."""
    (scratch / "ids.json").write_text(json.dumps(ids))
    command = [godwit, "eval", "-m", model, "--ids", scratch / "ids.json", "--ctx", len(ids)]
    arguments = [str(word) for word in [*command, *options]]
    return subprocess.run(
        arguments, capture_output=True, errors="replace", timeout=600, check=False, **popen
    )


def godwit_logits(godwit, model, ids, scratch, *options):
    out = scratch / "logits.safetensors"
    result = run_eval(godwit, model, ids, scratch, "--save-logits", out, *options)
    assert result.returncode == 0, result.stderr
    return safetensors.numpy.load_file(out)["logits"]


def assert_close(actual, expected):
    """For the fast path. Rounding flips a few choices of expert or block, which moves those rows
    far, so the typical row is held tightly and the others only loosely."""
    assert np.isfinite(actual).all()
    assert_typical_row_close(actual, expected)
    assert np.mean(row_errors(actual, expected)) < 0.1


def assert_typical_row_close(actual, expected):
    """The limit is chosen, not derived: rounding activations to 8 bits costs each product about
    0.5%, and this leaves room for a model's chain of them."""
    assert np.median(row_errors(actual, expected)) < 0.05


def assert_exact(actual, expected):
    """For float32 runs, which differ only in the order of their sums."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
