"""Converts a checkpoint folder to GGUF by llama.cpp's conventions, with the gguf package.

Tensor names come from that package's own table, except those of qwen4_exp that it lacks.
"""

import json
import re

import gguf
import numpy as np
import safetensors

Type = gguf.GGMLQuantizationType

GGUF_ARCHITECTURES = {
    "llama": ("llama", gguf.MODEL_ARCH.LLAMA),
    "qwen3": ("qwen3", gguf.MODEL_ARCH.QWEN3),
    "qwen3_5": ("qwen35", gguf.MODEL_ARCH.QWEN35),
    "qwen3_5_moe": ("qwen35moe", gguf.MODEL_ARCH.QWEN35MOE),
    "qwen4_exp": ("qwen4exp", gguf.MODEL_ARCH.QWEN35MOE),
    "qwen3_next": ("qwen3next", gguf.MODEL_ARCH.QWEN3NEXT),
}
RENAMES = [
    (r"^model\.hyper_connection_mixer\.", "output_hc_"),
    (r"attn_hyper_connection\.", "hc_attn_"),
    (r"mlp_hyper_connection\.", "hc_ffn_"),
    (r"_hc_norm\b(?<!output_hc_norm)", "_norm"),
    (r"input_mix_weight_", ""),
    (r"block_inject_weight", "inject"),
    (r"self_attn\.indexer\.", "indexer."),
    (r"_layernorm", "_norm"),
    (r"ple\.(key|value)_proj", r"ple_\1"),
    (r"ple\.", "ple_"),
    (r"linear_attn\.A_log", "ssm_a"),
    (r"linear_attn\.dt_bias", "ssm_dt.bias"),
    (r"^model\.layers\.", "blk."),
]
# The draft head's own tensors, after "mtp." and "blk.N.nextn.".
HEAD_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
    "hyper_connection_mixer.hc_norm": "hc_head_norm",
    "hyper_connection_mixer.input_mix_weight_down": "hc_head_down",
    "hyper_connection_mixer.input_mix_weight_up": "hc_head_up",
}


def read_tensors(folder):
    """The text model, with floats widened to float32."""
    tensors = {}
    for file in folder.glob("model*.safetensors"):
        for name, entry in safetensors.deserialize(file.read_bytes()):
            dtype = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "I64": "<i8"}[entry["dtype"]]
            values = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
            if entry["dtype"] == "BF16":
                values = (values.astype(np.uint32) << 16).view(np.float32)
            elif entry["dtype"] == "F16":
                values = values.astype(np.float32)
            if not name.startswith("model.visual."):
                tensors[name.replace("language_model.", "")] = values
    return dict(sorted(tensors.items()))


def stack_experts(tensors):
    """Joins experts that are stored one by one, as transformers does."""
    for first in [name for name in tensors if name.endswith(".experts.0.down_proj.weight")]:
        group = first.removesuffix("0.down_proj.weight")
        count = sum(name.startswith(group) for name in tensors) // 3
        gate, up, down = (
            np.stack([tensors.pop(f"{group}{i}.{part}_proj.weight") for i in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors[group + "gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[group + "down_proj"] = down
    return tensors


def pop_matching(tensors, suffix):
    (name,) = [name for name in tensors if name.endswith(suffix)]
    return tensors.pop(name)


def pop_head(tensors, layers):
    """Removes the draft head, and returns it named as one more layer."""
    names = [name for name in tensors if name.startswith("mtp.")]
    own = {name.removeprefix("mtp."): tensors.pop(name) for name in names}
    if "fc_hidden.weight" in own:
        own["fc.weight"] = np.hstack([own.pop("fc_embedding.weight"), own.pop("fc_hidden.weight")])
    renamed = {f"{old}.weight": f"nextn.{new}.weight" for old, new in HEAD_NAMES.items()}
    return {
        f"model.layers.{layers}.{renamed.get(name, name.removeprefix('layers.0.'))}": values
        for name, values in own.items()
    }


def tile_heads(values, config, axis=0, skip=0):
    """Reorders value heads so that those of one key head are a whole set of key heads apart."""
    key_heads = config["linear_num_key_heads"]
    group = config["linear_num_value_heads"] // key_heads
    order = np.arange(skip, values.shape[axis]).reshape(key_heads, group, -1).swapaxes(0, 1)
    return values.take(np.concatenate([np.arange(skip), order.ravel()]), axis)


def convert_delta_tensor(name, values, config):
    if "A_log" in name:
        values = -np.exp(values)
    if config["model_type"] == "qwen3_next":
        return values
    if "in_proj_qkv" in name or "conv1d" in name:
        key_rows = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
        return tile_heads(values, config, skip=key_rows)
    if "out_proj" in name:
        return tile_heads(values, config, axis=1)
    return values if "norm" in name else tile_heads(values, config)


def split_qkvz(name, values, config):
    keys, heads = config["linear_key_head_dim"], config["linear_num_key_heads"]
    grouped = values.reshape(heads, -1, values.shape[1])
    parts = np.split(grouped, [keys, 2 * keys, keys + grouped.shape[1] // 2], axis=1)
    *qkv, z = (part.reshape(-1, values.shape[1]) for part in parts)
    return {name.replace("qkvz", "qkv"): np.concatenate(qkv), name.replace("qkvz", "z"): z}


def head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def convert_tensor(name, stored, config, architecture, joined):
    """What GGUF holds in place of one tensor, still under transformers' names."""
    values = stored[:, 0] if "conv1d" in name else stored
    if "qkvz" in name and not joined:
        return split_qkvz(name, values, config)
    if "linear_attn" in name:
        values = convert_delta_tensor(name, values, config)
    elif values.ndim == 1 and "linear_conv_kernel_dim" in config:
        values = values + 1
    elif architecture == "llama" and re.search(r"\.[qk]_proj", name):
        halves = values.reshape(-1, 2, head_dim(config) // 2, values.shape[1])
        values = halves.swapaxes(1, 2).reshape(values.shape)
    elif "shared_expert_gate" in name:
        values = values[0]
    elif "index_qk_proj" in name:
        rows = config["indexer_head_dim"]
        return {
            name.replace("index_qk", "q"): values[:-rows],
            name.replace("index_qk", "k"): values[-rows:],
        }
    elif "gate_up_proj" in name and not joined:
        gate, up = np.split(values, 2, axis=1)
        return {
            name.replace("gate_up", "gate") + ".weight": gate,
            name.replace("gate_up", "up") + ".weight": up,
        }
    return {name + ".weight" if ".experts." in name else name: values}


def gguf_name(name, table):
    if not re.search(r"A_log|dt_bias|indexer|\.ple\.", name) and (
        known := table.get_name(name, try_suffixes=[".weight"])
    ):
        return known
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def add_rope(writer, tensors, config):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta") or config["rope_theta"]
    dims = int(head_dim(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(theta)
    writer.add_rope_dimension_count(dims)
    if "mrope_section" in rope:
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    kind = rope.get("rope_type") or rope.get("type", "default")
    if kind == "llama3":
        frequencies = theta ** -(np.arange(0, dims, 2) / dims)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        limits = [rope["low_freq_factor"], rope["high_freq_factor"]]
        scales = np.interp(turns, limits, [1 / rope["factor"], 1])
        tensors["rope_freqs.weight"] = (1 / scales).astype(np.float32)
    elif kind != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
        if kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


# GGUF's key for each size that carries over as it is.
SIZES = {
    "vocab_size": "vocab_size",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
}


def add_sizes(writer, config):
    for key, gguf_key in SIZES.items():
        if key in config:
            writer.add_uint32(f"{writer.arch}.{gguf_key}", config[key])
    writer.add_key_length(head_dim(config))
    writer.add_value_length(head_dim(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if "linear_value_head_dim" in config:
        writer.add_ssm_inner_size(
            config["linear_num_value_heads"] * config["linear_value_head_dim"]
        )


def add_qwen4_parts(writer, stored, config):
    """Moves the hash constants from `stored` to the metadata, and returns the whole table."""

    def add_array(key, values, element):
        values = [int(value) for value in values]
        writer.add_key_value(f"qwen4exp.{key}", values, gguf.GGUFValueType.ARRAY, element)

    layers = np.arange(1, config["num_hidden_layers"] + 1)
    ratios = (layers % config["full_attention_interval"] == 0) * config["indexer_compress_ratio"]
    add_array("attention.compress_ratios", ratios, gguf.GGUFValueType.INT32)
    add_array("ple.layers", [config["ple_layer_ids"][0] - 1], gguf.GGUFValueType.INT32)
    for name, key in [
        ("layer_multipliers", "layer_multipliers"),
        ("ngram_heads_offsets", "head_offsets"),
        ("ngram_heads_vocab_sizes", "head_vocab_sizes"),
    ]:
        add_array(f"ple.{key}", pop_matching(stored, name), gguf.GGUFValueType.UINT64)
    shards = range(config["split_ngram_parts"])
    table = np.concatenate([pop_matching(stored, f"shard_{i}.weight") for i in shards])
    writer.add_uint32("qwen4exp.ple.eos_token_id", config["eos_token_id"])
    writer.add_uint32("qwen4exp.embedding_length_per_layer_input", table.shape[1])
    return table


def as_type(kind):
    """An encoder that stores matrices as `kind`."""
    return lambda _name, values: (gguf.quantize(values, kind), kind)


def without_tokenizer(writer):
    writer.add_tokenizer_model("none")


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def export(
    folder,
    out,
    encode=None,
    *,
    edit=without_tokenizer,
    joined=False,
    head=None,
    omit=(),
    vectors=(),
    **splitting,
):
    """Writes `out`. `encode(name, values)` gives each matrix's data and type; the default is F32.

    `edit(writer)` adds to the metadata, and `splitting` goes to gguf.GGUFWriter. The draft head is
    left out unless `head` is "inside", or "alone" for a sidecar. `joined` leaves whole the
    matrices that llama.cpp may split, and the tensors in `omit` are encoded but not written.
    Vectors and convolutions are encoded too if their names contain one of `vectors`.
    """
    outer = json.loads((folder / "config.json").read_text())
    config = outer.get("text_config", outer)
    architecture, table_architecture = GGUF_ARCHITECTURES[outer["model_type"]]
    layers = config["num_hidden_layers"]
    table = gguf.get_tensor_name_map(table_architecture, layers + 1)
    writer = gguf.GGUFWriter(out, architecture, **splitting)
    stored, tensors = stack_experts(read_tensors(folder)), {}
    draft_head = pop_head(stored, layers)
    add_sizes(writer, config | {"num_hidden_layers": layers + bool(head)})
    add_rope(writer, tensors, config)
    if architecture == "qwen4exp":
        tensors["per_layer_token_embd.weight"] = add_qwen4_parts(writer, stored, config)
    if head == "alone":
        stored, tensors = {}, {}
    if head:
        writer.add_nextn_predict_layers(1)
        stored |= draft_head
    for name, values in stored.items():
        converted = convert_tensor(name, values, config, architecture, joined)
        tensors |= {gguf_name(key, table): value for key, value in converted.items()}
    for name, values in tensors.items():
        data, kind = np.ascontiguousarray(values), Type.F32
        is_matrix = data.ndim > 1 and "conv1d" not in name
        if encode and (is_matrix or any(part in name for part in vectors)):
            data, kind = encode(name, data)
        if name not in omit:
            writer.add_tensor(name, data, raw_dtype=kind)
    edit(writer)
    finish(writer)
    return out
