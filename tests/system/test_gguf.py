"""GGUF files against the checkpoints they came from, the gguf package and llama.cpp."""

import itertools
import zlib

import checkpoints
import gguf
import gguf_export
import numpy as np
import pytest
from checkpoints import assert_exact, assert_typical_row_close, godwit_logits, reference
from gguf_export import Type, export
from weight_types import ALL_TYPES, COMMON_TYPES, dequantize, random_weights

CONVERTED = [*checkpoints.ARCHITECTURES, *checkpoints.ROPE_SCALINGS]


def f32_logits(godwit, model, ids, scratch, device, *options):
    return godwit_logits(
        godwit, model, ids, scratch, "--device", device, "--precision", "f32", *options
    )


@pytest.mark.parametrize("name", [*CONVERTED, "awkward-sizes"])
def test_a_converted_checkpoint_gives_the_same_logits(godwit, device, tmp_path, name):
    model = reference(godwit, name)
    file = export(model.folder, tmp_path / "model.gguf")
    assert_exact(f32_logits(godwit, file, model.ids, tmp_path, device), model.logits)


@pytest.mark.parametrize(
    ("name", "joined"), [("qwen3_5_moe", "ffn_gate_up_exps"), ("qwen3_next", "ssm_in")]
)
def test_matrices_may_share_a_tensor(godwit, device, tmp_path, name, joined):
    model = reference(godwit, name)
    file = export(model.folder, tmp_path / "model.gguf", joined=True)
    assert any(joined in tensor.name for tensor in gguf.GGUFReader(file).tensors)
    assert_exact(f32_logits(godwit, file, model.ids, tmp_path, device), model.logits)


def test_any_part_of_a_split_file_loads_all_of_them(godwit, device, tmp_path):
    model = reference(godwit, "qwen4_exp")
    encode = gguf_export.as_type(Type.BF16)
    export(model.folder, tmp_path / "m.gguf", encode, split_max_tensors=70, small_first_shard=True)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) == 3
    for part in parts:
        assert_exact(f32_logits(godwit, part, model.ids, tmp_path, device), model.logits)


# Not the awkward sizes: llama.cpp needs the n-gram embedding to be as wide as the hidden state.
@pytest.mark.parametrize("name", CONVERTED)
def test_llama_cpp_reads_the_same_file_and_agrees(godwit, tmp_path, name):
    llama_cpp = pytest.importorskip("llama_cpp")
    model = reference(godwit, name)
    file = export(model.folder, tmp_path / "model.gguf")
    peer = llama_cpp.Llama(
        str(file),
        n_ctx=256,
        n_threads=2,
        n_threads_batch=2,
        logits_all=True,
        type_k=llama_cpp.GGML_TYPE_F32,
        type_v=llama_cpp.GGML_TYPE_F32,
        verbose=False,
    )
    peer.eval(model.ids)
    assert_exact(f32_logits(godwit, file, model.ids, tmp_path, "cpu"), peer.scores[: peer.n_tokens])


def head_probe(out, head, kind, width):
    """A model whose logits for token t are column t of its output head.

    Its one layer adds nothing, and its embeddings are one-hot before and after the final norm.
    """
    writer = gguf.GGUFWriter(out, "llama")
    sizes = {"hidden_size": width, "intermediate_size": 32, "max_position_embeddings": width}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "rms_norm_eps": 1e-20}
    gguf_export.add_sizes(writer, sizes)
    gguf_export.without_tokenizer(writer)
    writer.add_tensor("token_embd.weight", np.eye(width, dtype=np.float32))
    writer.add_tensor("output_norm.weight", np.full(width, width**-0.5, np.float32))
    writer.add_tensor("output.weight", head, raw_dtype=kind)
    shapes = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
    shapes |= {"ffn_gate": (32, width), "ffn_up": (32, width), "ffn_down": (width, 32)}
    for name, shape in (shapes | {"attn_norm": width, "ffn_norm": width}).items():
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros(shape, np.float32))
    gguf_export.finish(writer)
    return out


@pytest.mark.parametrize("kind", ALL_TYPES, ids=lambda kind: kind.name)
def test_weights_decode_exactly_as_in_the_gguf_package(godwit, device, tmp_path, kind):
    head = random_weights(kind, (256, 256), 1, seed=0)
    file = head_probe(tmp_path / "probe.gguf", head, kind, 256)
    decoded = f32_logits(godwit, file, list(range(256)), tmp_path, device).T
    np.testing.assert_array_equal(decoded, dequantize(head, kind))


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0], ids=lambda kind: kind.name)
def test_quantize_rounds_as_the_gguf_package_does(godwit, device, tmp_path, kind):
    def encode(name, values):
        per_token = name in ("token_embd.weight", "output.weight")  # these keep 8 bits
        return gguf_export.as_type(Type.Q8_0 if per_token else kind)(name, values)

    model = reference(godwit, "llama")
    file = export(model.folder, tmp_path / "model.gguf", encode)
    np.testing.assert_array_equal(
        f32_logits(
            godwit, model.folder, model.ids, tmp_path, device, "--quantize", kind.name.lower()
        ),
        f32_logits(godwit, file, model.ids, tmp_path, device),
    )


@pytest.mark.parametrize("first", [0, 3, 6])
@pytest.mark.parametrize("name", ["llama", "qwen4_exp"])
def test_types_mixed_tensor_by_tensor(godwit, device, tmp_path, name, first):
    model = reference(godwit, name)
    kinds, chosen = itertools.cycle(COMMON_TYPES[first:] + COMMON_TYPES[:first]), {}

    def mixed(tensor, values):
        kind = next(k for k in kinds if values.shape[-1] % gguf.GGML_QUANT_SIZES[k][0] == 0)
        data = random_weights(kind, values.shape, values.std(), zlib.crc32(tensor.encode()))
        if "indexer.q_proj" in tensor:
            data = gguf.quantize(values, kind := Type.BF16)  # keeps its guard against ties
        chosen[tensor] = data, kind
        return data, kind

    def decoded(tensor, _values):
        return gguf.dequantize(*chosen[tensor]), Type.F32

    file = export(model.folder, tmp_path / "mixed.gguf", mixed)
    assert {kind for _, kind in chosen.values()} == set(COMMON_TYPES)
    twin = export(model.folder, tmp_path / "decoded.gguf", decoded)
    expected = f32_logits(godwit, twin, model.ids, tmp_path, "cpu")
    assert_exact(f32_logits(godwit, file, model.ids, tmp_path, device), expected)
    for chunk in (1, 512):
        options = ["--device", device, "--chunk", chunk]
        fast = godwit_logits(godwit, file, model.ids, tmp_path, *options)
        assert_typical_row_close(fast, expected)
