"""The Python programs in examples/. test_install.py builds the CMake one."""

import copy
import re
import sys

import checkpoints
import pytest
import torch
from conftest import ROOT
from transformers import AutoModelForCausalLM, DynamicCache

pytest.importorskip("godwit", reason="configure with -DGODWIT_PYTHON=ON")

import qwen4_selector
import turboquant_cache
from turboquant_cache import TurboQuantCache

DOCS_CODE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
assert DOCS_CODE
DOCS_MODEL = "Qwen/Qwen3.5-0.8B"


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def load(godwit, name, device):
    reference = checkpoints.reference(godwit, name)
    model = AutoModelForCausalLM.from_pretrained(reference.folder, dtype=torch.float32)
    return model.to(device), torch.tensor([reference.ids], device=device)


def run_main(example, monkeypatch, capsys, *words):
    monkeypatch.setattr(sys, "argv", [example.__file__, *map(str, words)])
    example.main()
    return capsys.readouterr().out


def test_our_selector_gives_equal_logits_with_padding_and_a_cache(godwit, device):
    theirs, ids = load(godwit, "qwen4_exp", device)
    ours = copy.deepcopy(theirs)
    qwen4_selector.use_godwit_selector(ours)
    ids = torch.cat([ids, ids.flip(1)])
    mask = torch.ones_like(ids)
    mask[1, :7] = 0
    options = {"max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
    expected, actual = (m.generate(ids, attention_mask=mask, **options) for m in (theirs, ours))
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))

    logits = ours(ids, use_cache=False).logits
    assert torch.equal(logits, theirs(ids, use_cache=False).logits)
    with pytest.raises(ValueError, match="left padding only"):
        ours(ids, attention_mask=mask.flip(1))

    # The selection matters: one block more changes the result.
    for module in ours.modules():
        if isinstance(module, qwen4_selector.GodwitIndexer):
            module.token_budget += module.compress_ratio
    assert not torch.allclose(ours(ids, use_cache=False).logits, logits, atol=1e-2)


def test_the_selector_example_runs(godwit, monkeypatch, capsys):
    folder = checkpoints.reference(godwit, "qwen4_exp").folder
    assert run_main(qwen4_selector, monkeypatch, capsys, folder).startswith("144 of 144 rows")


def test_the_cache_returns_what_its_codes_stand_for(device):
    layer = turboquant_cache.TurboQuantLayer(index=1, capacity=50, seed=0)
    keys, values = torch.randn(2, 3, 2, 50, 128, device=device)
    layer.update(keys[:, :, :40], values[:, :, :40])
    layer.update(-keys[:, :, 40:45], values[:, :, 40:45])
    layer.crop(-5)
    layer.update(keys[:, :, 40:49], values[:, :, 40:49])
    outputs = layer.update(keys[:, :, 49:], values[:, :, 49:])
    for actual, exact, bytes_each in zip(outputs, [keys, values], [52, 36], strict=True):
        assert torch.equal(actual[:, :, 49], exact[:, :, 49])
        assert torch.cosine_similarity(actual, exact, dim=3).min() > 0.85
        stored = layer.keys if exact is keys else layer.values
        assert stored.nbytes == 3 * 2 * 50 * bytes_each
    with pytest.raises(RuntimeError, match="capacity of 50"):
        layer.update(keys, values)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_a_model_decodes_from_the_cache(godwit, device, name):
    model, ids = load(godwit, name, device)

    def last_logits(cache):
        first = model(ids[:, :-1], cache=cache).logits
        assert cache.get_seq_length() == ids.shape[1] - 1
        return first, model(ids[:, -1:], cache=cache).logits

    exact = last_logits(DynamicCache(config=model.config))
    packed = last_logits(TurboQuantCache(model.config, capacity=ids.shape[1]))
    assert torch.equal(packed[0], exact[0])  # a prompt attends to itself unrounded
    assert 0.9 < torch.cosine_similarity(packed[1], exact[1], dim=2) < 1 - 1e-5


def test_the_cache_example_runs_a_real_model(hub_model, monkeypatch, capsys):
    question = "What is the capital of France?"
    out = run_main(turboquant_cache, monkeypatch, capsys, hub_model, question, "-n", 10)
    assert "Paris" in out
    assert "[4320 bytes of cache for each token]" in out  # 30 layers of 3 heads, 28 + 20 bytes


@pytest.mark.parametrize(
    "block", DOCS_CODE, ids=lambda block: re.sub(r"\W+", "-", block.partition("\n")[0])
)
def test_the_code_in_the_docs_runs(block, request):
    if "cuda" in block and not torch.cuda.is_available():
        pytest.skip("no NVIDIA GPU")
    if DOCS_MODEL in block:
        block = block.replace(DOCS_MODEL, str(request.getfixturevalue("hub_model")))
    exec(block, {})
