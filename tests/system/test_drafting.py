"""Draft heads against an independent implementation, and drafting through the command."""

import json
import re

import checkpoints
import gguf_export
import numpy as np
import pytest
import safetensors.numpy
from conftest import run

HYBRIDS = ["qwen3_5", "qwen3_5_moe", "qwen4_exp"]
DECODED = 30


@pytest.mark.parametrize("storage", ["safetensors", "inside", "alone"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_float32_draft_logits_are_exact(godwit, shared, device, tmp_path, name, storage):
    model = checkpoints.independent_reference(godwit, shared, name, ["--arch", name])
    trunk, sidecar = model.folder, []
    if storage == "inside":
        trunk = gguf_export.export(model.folder, tmp_path / "model.gguf", head="inside")
    elif storage == "alone":
        trunk = gguf_export.export(model.folder, tmp_path / "model.gguf")
        sidecar = [gguf_export.export(model.folder, tmp_path / "head.gguf", head="alone")]
    ids, out = tmp_path / "ids.json", tmp_path / "logits.safetensors"
    ids.write_text(json.dumps(model.ids))
    prefilled = len(model.ids) - DECODED

    driver = godwit.parent / "tests" / "draft_driver"
    run(driver, device, trunk, ids, prefilled, out, *sidecar)
    positions = np.arange(prefilled, len(model.ids) - 1)
    expected = model.expected("mtp_logits")[positions[positions % 3 != 2]]
    checkpoints.assert_exact(safetensors.numpy.load_file(out)["logits"], expected)


@pytest.fixture
def write_code(godwit, tiny, device):
    prompt = json.loads((tiny / "expected.json").read_text())["cases"][0]["prompt"]
    common = ["-m", tiny, "--device", device, "--raw", "-p", prompt, "-n", 100]
    return lambda *options, status=0: run(godwit, "run", *common, *options, status=status)


@pytest.mark.parametrize("sampling", [["--temp", 0], ["--temp", 0.8, "--seed", 5]])
def test_drafts_are_on_by_default_and_change_no_text(write_code, sampling):
    plain, fixed, default = (
        write_code(*sampling, *drafts) for drafts in (["--draft", 0], ["--draft", 3], [])
    )
    assert plain.stdout
    assert plain.stdout == fixed.stdout == default.stdout
    assert "a step" not in plain.stderr
    assert "a step" in default.stderr
    assert float(re.search(r"([\d.]+) a step", fixed.stderr)[1]) > 1.3


def test_a_sidecar_that_does_not_fit_is_refused(godwit, shared, write_code, tmp_path):
    def refusal(name, head):
        model = checkpoints.independent_reference(godwit, shared, name, ["--arch", name])
        sidecar = gguf_export.export(model.folder, tmp_path / f"{name}.gguf", head=head)
        result = write_code("--draft-model", sidecar, status=1)
        assert result.stdout == ""
        return result.stderr

    assert "expected a draft head for qwen4exp, found qwen35" in refusal("qwen3_5", "alone")
    assert "blk.4.nextn.eh_proj.weight" in refusal("qwen4_exp", None)


def test_bench_times_a_cycle_of_drafts(godwit, tiny, device):
    def measured(*options):
        common = ["-m", tiny, "--device", device, "-p", 0, "-n", 4, "--json"]
        return json.loads(run(godwit, "bench", *common, *options).stdout)[0]

    assert "draft_cycle_ms" not in measured()
    assert measured("--draft", 3)["draft_cycle_ms"] > 0
