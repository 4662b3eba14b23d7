"""A small model in the layout and the mix of types of each released Qwen3.8-Flash-Next GGUF."""

import dataclasses
import functools
import itertools
import json
import re
import zlib

import gguf
import gguf_export
import numpy as np
import pytest
import safetensors.numpy
from checkpoints import assert_exact, assert_typical_row_close, godwit_logits, reference, run_eval
from conftest import run
from mock_hub import MockHub
from weight_types import Q2_0, Type, block_weights, dequantize, random_weights

TABLE = "per_layer_token_embd.weight"
SIDECAR = "MTP/mtp-Qwen3.8-Flash-Next-shared-Q8_0.gguf"
TABLE_SIDECAR = "Qwen3.8-Flash-Next-PLE-Q4_1.gguf"
Q4_K_XL = "UD-Q4_K_XL/Qwen3.8-Flash-Next-UD-Q4_K_XL"

export = functools.partial(gguf_export.export, vectors=("gate_inp_shexp", "ple_conv1d"))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each matrix takes the next type of its class that fits its rows."""

    gate_and_up: tuple
    down: tuple
    dense: tuple = (Type.Q8_0,)
    mixers: tuple = (Type.Q8_0,)
    embedding: tuple = (Type.Q8_0,)
    output: tuple = (Type.Q8_0,)
    table: tuple = (Type.IQ4_NL,)
    gates: Type = Type.F32  # routers, injections, alpha and beta
    ple_conv: Type = Type.F32
    head: str | None = None  # "inside", or "alone" for a sidecar
    pads_down: bool = False
    table_apart: bool = False
    base: str = "released-widths"


DS4 = {"mixers": (Type.F16,), "embedding": (Type.BF16,), "table": (Type.BF16,), "head": "inside"}
GSQ = {
    "dense": (
        *(Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_XS, Type.IQ3_S),
        *(Q2_0, Type.IQ4_NL, Type.Q4_0, Type.Q5_0, Type.BF16),
    ),
    "mixers": (Type.BF16,),
    "output": (Type.Q5_K,),
    "gates": Type.BF16,
    "ple_conv": Type.F16,
}
LAYOUTS = {
    "UD-Q4_K_XL": Layout((Type.Q4_K, Type.Q5_K), (Type.Q5_1, Type.Q8_0), head="alone"),
    "UD-IQ4_XS": Layout((Type.IQ3_S, Type.IQ4_XS), (Type.IQ4_NL, Type.Q8_0), output=(Type.Q6_K,)),
    "UD-v3.1": Layout((Type.IQ3_XXS, Type.IQ4_XS, Type.IQ2_S), (Type.Q5_0, Q2_0)),
    "UD-Q6_K_XL": Layout((Type.Q6_K, Type.Q8_0), (Type.Q8_0,), table=(Type.Q8_0,)),
    "UD-IQ1_S": Layout(
        (Type.IQ1_S, Type.IQ2_XXS), (Type.IQ4_NL,), (Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q8_0)
    ),
    "GSQ-RCO": Layout(
        (Q2_0, Type.IQ2_XS, Type.IQ3_XXS), (Q2_0, Type.IQ4_NL), **GSQ, embedding=(Type.IQ3_S,)
    ),
    "GSQ-RCO-Coder": Layout(
        (Type.IQ1_M, Type.IQ2_S), (Q2_0,), **GSQ, embedding=(Type.Q3_K,), base="256-experts"
    ),
    "ds4-Q4": Layout((Type.Q4_K,), (Type.MXFP4,), **DS4),
    "ds4-Q2": Layout((Type.IQ2_XXS,), (Type.Q2_K, Type.Q4_K), **DS4, pads_down=True),
    "ds4-older": Layout(
        (Type.Q4_K,), (Type.MXFP4,), **DS4 | {"table": (Type.Q4_1,)}, table_apart=True
    ),
}
CLASSES = {
    "ffn_(gate|up)_exps": "gate_and_up",
    "ffn_down_exps": "down",
    "hc_": "mixers",
    TABLE: "table",
    "token_embd": "embedding",
    r"^output\.": "output",
    "": "dense",
}


class Mixer:
    """Encoders for export(): one draws a layout's matrices, and the other expands the same."""

    def __init__(self, layout):
        self.layout, self.chosen = layout, {}
        self.kinds = {name: itertools.cycle(getattr(layout, name)) for name in CLASSES.values()}

    def stored(self, name, values):
        if re.search("gate_inp|inject|ssm_(alpha|beta)", name):
            return gguf.quantize(values, self.layout.gates), self.layout.gates
        if "ple_conv1d" in name:
            return gguf.quantize(values, self.layout.ple_conv), self.layout.ple_conv
        if "indexer" in name:
            return gguf.quantize(values, Type.BF16), Type.BF16
        if name not in self.chosen:
            group = next(group for pattern, group in CLASSES.items() if re.search(pattern, name))
            *rows, cols = values.shape
            if group == "down" and self.layout.pads_down:
                cols += -cols % 256
            kind = next(kind for kind in self.kinds[group] if cols % block_weights(kind) == 0)
            seed = zlib.crc32(name.encode())
            self.chosen[name] = random_weights(kind, (*rows, cols), values.std(), seed), kind
        return self.chosen[name]

    def expanded(self, name, values):
        weights = dequantize(*self.stored(name, values))[..., : values.shape[-1]]
        return np.ascontiguousarray(weights), Type.F32


def with_tokenizer(writer):
    """512 tokens: each byte, alone and after an "a"."""
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    characters = gguf.vocab.bytes_to_unicode()
    writer.add_token_list([*characters.values(), *(f"a{c}" for c in characters.values())])
    writer.add_token_merges([f"a {c}" for c in characters.values()])


def write_table(out, main, data, kind, spoil=0):
    """ds4's sidecar, which repeats the model's hash constants."""
    fields = gguf.GGUFReader(main).fields
    writer = gguf.GGUFWriter(out, "qwen4-exp-ple")
    writer.add_tensor("ple.weight", data, raw_dtype=kind)
    for name, key in [
        ("layer_multipliers", "layer_multipliers"),
        ("ngram_heads_offsets", "head_offsets"),
        ("ngram_heads_vocab_sizes", "head_vocab_sizes"),
    ]:
        values = np.array(fields[f"qwen4exp.ple.{key}"].contents(), np.int64)
        writer.add_tensor(f"ple.{name}", values + spoil)
    gguf_export.finish(writer)


def publish(folder, mixer, out, stem=Q4_K_XL, max_tensors=30):
    """Writes a layout's files under `out`, and returns the one to open."""
    layout, main = mixer.layout, out / f"{stem}.gguf"
    main.parent.mkdir(parents=True, exist_ok=True)
    if layout.head == "inside":
        omit = [TABLE] if layout.table_apart else []
        export(folder, main, mixer.stored, head="inside", omit=omit)
        if layout.table_apart:
            write_table(main.with_name(TABLE_SIDECAR), main, *mixer.chosen[TABLE])
        return main
    splitting = {"split_max_tensors": max_tensors, "small_first_shard": True}
    export(folder, main, mixer.stored, edit=with_tokenizer, **splitting)
    if layout.head == "alone":
        (out / SIDECAR).parent.mkdir(exist_ok=True)
        export(folder, out / SIDECAR, mixer.stored, head="alone")
    return min(main.parent.glob("*-of-*.gguf"))


def draft_logits(godwit, file, ids, scratch):
    (scratch / "ids.json").write_text(json.dumps(ids))
    out = scratch / "draft.safetensors"
    driver = godwit.parent / "tests" / "draft_driver"
    assert run(driver, "cpu", file, scratch / "ids.json", len(ids) - 10, out).stderr == ""
    return safetensors.numpy.load_file(out)["logits"]


@pytest.fixture
def model(godwit):
    return reference(godwit, "released-widths")


@pytest.fixture
def refusal(godwit, tmp_path):
    def line(file, *options):
        result = run_eval(godwit, file, [1, 2, 3], tmp_path, *(options or ("--device", "cpu")))
        assert (result.returncode, result.stdout) == (1, ""), result.stderr
        (only,) = result.stderr.splitlines()
        return only

    return line


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_logits_of_its_expansion(godwit, device, tmp_path, name):
    layout = LAYOUTS[name]
    model, mixer = reference(godwit, layout.base), Mixer(layout)
    file = publish(model.folder, mixer, tmp_path)
    twin = export(
        model.folder, tmp_path / "f32.gguf", mixer.expanded, head=layout.head and "inside"
    )
    assert {kind for _, kind in mixer.chosen.values()} >= {*layout.gate_and_up, *layout.down}

    def logits(path, *options):
        return godwit_logits(godwit, path, model.ids, tmp_path, "--device", device, *options)

    expected = logits(twin, "--precision", "f32")
    assert_exact(logits(file, "--precision", "f32"), expected)
    for chunk in (1, 512):
        assert_typical_row_close(logits(file, "--chunk", chunk), expected)
    if layout.head:
        assert_exact(*(draft_logits(godwit, path, model.ids, tmp_path) for path in (file, twin)))


def test_a_table_that_is_missing_or_another_models_is_refused(model, refusal, tmp_path):
    mixer = Mixer(LAYOUTS["ds4-older"])
    file = publish(model.folder, mixer, tmp_path, "renamed")
    data, kind = mixer.chosen[TABLE]
    write_table(tmp_path / TABLE_SIDECAR, file, data[:100], kind)
    assert "does not fit the table's 100" in refusal(file)
    write_table(tmp_path / TABLE_SIDECAR, file, data, kind, spoil=2)
    assert f"{TABLE_SIDECAR}: ple.layer_multipliers: the table is another" in refusal(file)
    (tmp_path / TABLE_SIDECAR).unlink()
    assert f"the n-gram table {TABLE} is missing" in refusal(file)


@pytest.mark.parametrize("part", [2, 3])
def test_a_part_from_another_upload_is_refused(model, refusal, tmp_path, part):
    mixer = Mixer(LAYOUTS["UD-IQ4_XS"])
    file = publish(model.folder, mixer, tmp_path / "old")
    publish(model.folder, mixer, tmp_path / "new", max_tensors=27)
    name = f"{Q4_K_XL}-0000{part}-of-00004.gguf"
    (tmp_path / "new" / name).replace(tmp_path / "old" / name)
    assert "different uploads" in refusal(file)


def test_a_draft_head_is_found_only_if_it_is_the_models(godwit, model, tmp_path):
    def plan(file, *options):
        result = run(godwit, "inspect", "-m", file, "--device", "cpu", *options)
        return "with a draft head" in result.stdout, result.stderr

    file = publish(model.folder, Mixer(LAYOUTS["UD-Q4_K_XL"]), tmp_path)
    assert plan(file)[0]
    assert not plan(file, "--draft", 0)[0]
    beside = (tmp_path / SIDECAR).rename(file.with_name("mtp-Qwen3.8-Flash-Next-Q4_K_M.gguf"))
    assert plan(file)[0]
    beside.rename(beside := file.with_name("mtp-Qwen3.5-0.8B-Q8_0.gguf"))
    assert plan(file) == (False, "")

    # This one has the name, and too few experts.
    beside.rename(tmp_path / SIDECAR)
    coder = LAYOUTS["GSQ-RCO-Coder"]
    stem = "IQ1_M/Qwen3.8-Flash-Next-GSQ-RCO-IQ1_M"
    used, warning = plan(
        publish(reference(godwit, coder.base).folder, Mixer(coder), tmp_path, stem)
    )
    assert not used
    assert "going on without the draft head" in warning


@pytest.fixture
def unsloth(model, tmp_path):
    """Unsloth's repository. The files that should be left alone hold nothing."""
    upload = tmp_path / "upload"
    publish(model.folder, Mixer(LAYOUTS["UD-Q4_K_XL"]), upload)
    others = [
        *(f"UD-IQ4_XS/Qwen3.8-Flash-Next-UD-IQ4_XS-0000{i}-of-00003.gguf" for i in (1, 2, 3)),
        *(f"MTP/mtp-Qwen3.8-Flash-Next-{quant}.gguf" for quant in ("Q4_K_M", "shared-Q4_K_M")),
        *("mmproj-BF16.gguf", "mmproj-F16.gguf", "README.md"),
    ]
    files = {str(p.relative_to(upload)): p.read_bytes() for p in upload.rglob("*.gguf")}
    hub = MockHub(files | dict.fromkeys(others, b"-"), name="unsloth/Qwen3.8-Flash-Next-GGUF")
    yield hub
    hub.close()


def from_hub(godwit, hub, home, variant, command="run", status=0):
    env = {"HOME": str(home), "HF_ENDPOINT": hub.front.url}
    options = ["--raw", "-p", "hello", "-n", 8, "--temp", 0] if command == "run" else []
    words = [godwit, command, "-m", hub.name + variant, "--device", "cpu", *options]
    return run(*words, status=status, env=env)


@pytest.mark.parametrize("variant", [":UD-Q4_K_XL", ""])
def test_the_hub_name_fetches_four_parts_and_the_draft_head(godwit, unsloth, tmp_path, variant):
    assert "reply: 8 tokens" in from_hub(godwit, unsloth, tmp_path, variant).stderr
    parts = [f"{Q4_K_XL}-0000{i}-of-00004.gguf" for i in (1, 2, 3, 4)]
    assert unsloth.downloads() == [SIDECAR, *parts]

    unsloth.front.requests.clear()
    assert "with a draft head" in from_hub(godwit, unsloth, tmp_path, variant, "inspect").stdout
    assert unsloth.front.requests == []


def test_disk_space_is_checked_for_all_files_before_any_is_fetched(godwit, unsloth, tmp_path):
    def enlarge(listing):
        for sibling in listing["siblings"]:
            sibling["size"] = 10**13

    unsloth.edit_listing = enlarge
    result = from_hub(godwit, unsloth, tmp_path, ":UD-Q4_K_XL", status=1)
    assert unsloth.downloads() == []
    assert "needs 50000.0 GB more" in result.stderr
