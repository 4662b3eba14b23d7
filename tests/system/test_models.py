"""Every architecture against transformers."""

import json
from pathlib import Path

import checkpoints
import pytest
from checkpoints import assert_close, assert_exact, godwit_logits, reference

CHUNKS = [1, 13, 512]

AWKWARD = {
    "num_hidden_layers": 3,
    "moe_intermediate_size": 640,
    "ple_embed_dim": 2560,
    "num_attention_heads": 24,
    "num_experts_per_tok": 10,
}
TOOL_ARCHITECTURES = ["llama", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen4_exp"]
TOOL_ARGUMENTS = {name: ["--arch", name] for name in TOOL_ARCHITECTURES} | {
    "awkward-sizes": ["--arch", "qwen4_exp", "--set", json.dumps(AWKWARD)]
}


def logits_of(godwit, model, scratch, device, precision, chunk):
    options = ["--device", device, "--precision", precision, "--chunk", chunk]
    return godwit_logits(godwit, model.folder, model.ids, scratch, *options)


@pytest.mark.parametrize("chunk", CHUNKS)
@pytest.mark.parametrize("name", checkpoints.RECIPES)
def test_float32_logits_equal_transformers(godwit, device, tmp_path, name, chunk):
    model = reference(godwit, name)
    assert_exact(logits_of(godwit, model, tmp_path, device, "f32", chunk), model.logits)


@pytest.mark.parametrize("chunk", [1, 512])
@pytest.mark.parametrize("name", checkpoints.RECIPES)
def test_fast_logits_are_close_to_transformers(godwit, device, tmp_path, name, chunk):
    model = reference(godwit, name)
    assert_close(logits_of(godwit, model, tmp_path, device, "fast", chunk), model.logits)


@pytest.mark.parametrize("chunk", [1, 512])
@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_activations_past_half_precision_survive_quantised_experts(
    godwit, device, tmp_path, kind, chunk
):
    model = reference(godwit, "huge-activations")
    assert model.expected("largest_activation")[0] > 4 * 65504
    options = [tmp_path, "--device", device, "--quantize", kind, "--chunk", chunk, "--precision"]
    assert_close(
        godwit_logits(godwit, model.folder, model.ids, *options, "fast"),
        godwit_logits(godwit, model.folder, model.ids, *options, "f32"),
    )


@pytest.mark.parametrize("chunk", CHUNKS)
@pytest.mark.parametrize("name", TOOL_ARGUMENTS)
def test_checkpoints_from_an_independent_maker(godwit, shared, device, tmp_path, name, chunk):
    model = checkpoints.independent_reference(godwit, shared, name, TOOL_ARGUMENTS[name])
    assert_exact(logits_of(godwit, model, tmp_path, device, "f32", chunk), model.logits)


def test_real_model_perplexity_is_within_half_a_percent(godwit, hub_model, device, tmp_path):
    def measure(out):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        ids = AutoTokenizer.from_pretrained(hub_model)(text, return_tensors="pt").input_ids[:, :768]
        model = AutoModelForCausalLM.from_pretrained(hub_model, dtype=torch.float32)
        with torch.no_grad():
            perplexity = model(ids, labels=ids).loss.exp().item()
        (out / "expected.json").write_text(json.dumps([ids[0].tolist(), perplexity]))

    text = Path(json.__file__).read_text()  # prose and code, present wherever Python is
    cache = checkpoints.cache_folder(godwit) / "real-perplexity"
    folder = checkpoints.cached(cache, (hub_model.name, text), measure)
    ids, expected = json.loads((folder / "expected.json").read_text())
    result = checkpoints.run_eval(godwit, hub_model, ids, tmp_path, "--device", device, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["perplexity"] == pytest.approx(expected, rel=0.005)
