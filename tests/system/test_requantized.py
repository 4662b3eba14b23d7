"""Models that llama.cpp has quantised, against its own expansion of them to F32."""

import ctypes
import re
import shutil

import gguf
import numpy as np
import pytest
from checkpoints import assert_exact, godwit_logits, reference
from conftest import run
from gguf_export import export, finish
from weight_types import ALL_TYPES, FLOATS, Q2_0, Type

QUANTIZED = [kind for kind in ALL_TYPES if kind not in FLOATS]
LARGE_MATRIX = re.compile(r"blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ssm_out|ffn_\w+_exps)\.weight")


def with_library(source, out, kinds, importance):
    """Through llama-cpp-python. Without `kinds`, everything becomes F32."""
    llama = pytest.importorskip("llama_cpp")
    options = llama.llama_model_quantize_default_params()
    options.nthread, options.allow_requantize = 2, True
    options.ftype = llama.LLAMA_FTYPE_MOSTLY_Q8_0 if kinds else llama.LLAMA_FTYPE_ALL_F32
    if kinds:
        # Both lists end with an empty entry.
        overrides = [(re.escape(name).encode(), kind) for name, kind in kinds.items()]
        options.tt_overrides = (llama.llama_model_tensor_override * (len(kinds) + 1))(*overrides)
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [(n.encode(), v.ctypes.data_as(floats), v.size) for n, v in importance.items()]
        options.imatrix = (llama.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    assert llama.llama_model_quantize(bytes(source), bytes(out), options) == 0


def with_command(source, out, kinds, importance):
    """The same through llama-quantize, such as conda-forge's."""
    command = [shutil.which("llama-quantize") or pytest.skip("llama-quantize is not on the PATH")]
    if kinds:
        writer = gguf.GGUFWriter(file := out.with_name("imatrix.gguf"), "imatrix")
        writer.add_array("imatrix.datasets", ["random"])
        writer.add_uint32("imatrix.chunk_count", 1)
        writer.add_uint32("imatrix.chunk_size", 1)
        for name, values in importance.items():
            writer.add_tensor(f"{name}.in_sum2", values)
            writer.add_tensor(f"{name}.counts", np.ones((len(values), 1), np.float32))
        finish(writer)
        command += ["--imatrix", file]
    for name, kind in kinds.items():
        command += ["--tensor-type", f"{re.escape(name)}={kind.name}"]
    command += ["--allow-requantize", source, out, "Q8_0" if kinds else "F32", "2"]
    run(*command)


@pytest.mark.parametrize(
    ("quantize", "left_out"),
    [
        # llama.cpp takes 18 s to prepare its search of these grids.
        (with_library, [Type.IQ1_S, Type.IQ1_M, Type.IQ2_XS, Type.IQ2_S]),
        (with_command, [Q2_0]),  # packaged builds predate it
    ],
    ids=["library", "command"],
)
def test_a_requantised_model_gives_the_logits_of_its_expansion(
    godwit, device, tmp_path, quantize, left_out
):
    model = reference(godwit, "qwen3_5_moe")
    source = export(model.folder, tmp_path / "source.gguf")
    matrices = [t for t in gguf.GGUFReader(source).tensors if LARGE_MATRIX.fullmatch(t.name)]
    # The grids, which are slow to search, get the smallest matrices.
    wanted = [kind for kind in QUANTIZED[::-1] if kind not in left_out]
    matrices.sort(key=lambda tensor: tensor.n_elements)
    kinds = {t.name: wanted[i] if i < len(wanted) else Type.Q5_1 for i, t in enumerate(matrices)}
    rng = np.random.default_rng(0)
    shapes = {t.name: (len(t.data) if t.data.ndim == 3 else 1, t.data.shape[-1]) for t in matrices}
    importance = {name: rng.uniform(1, 2, size).astype(np.float32) for name, size in shapes.items()}

    small, expanded = tmp_path / "small.gguf", tmp_path / "expanded.gguf"
    quantize(source, small, kinds, importance)
    quantize(small, expanded, {}, {})
    assert {tensor.tensor_type for tensor in gguf.GGUFReader(expanded).tensors} == {Type.F32}
    listing = run(godwit, "inspect", "-m", small, "--device", "cpu").stdout
    assert set(re.findall(r"(\w+) +\d+ tensors", listing)) == {"F32", *(k.name for k in wanted)}

    options = [model.ids, tmp_path, "--device", device, "--precision", "f32"]
    assert_exact(godwit_logits(godwit, small, *options), godwit_logits(godwit, expanded, *options))
