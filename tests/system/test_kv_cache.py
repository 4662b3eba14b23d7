"""Compressed caches on a trained model, through the command."""

import json

import numpy as np
import pytest
from conftest import run
from safetensors.numpy import load_file

TYPES = ["q8", "turbo", "qjl", "k4v4", "k3v2"]


@pytest.fixture(scope="module")
def call(godwit, tiny):
    common = ["-m", tiny, "--device", "cpu", "-f", "-"]
    return lambda command, text, *words: run(godwit, command, *common, *words, stdin=text).stdout


@pytest.fixture(scope="module")
def text(tiny):
    return (tiny / "heldout.txt").read_text()


def log_softmax(path):
    logits = load_file(path)["logits"].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_a_comparison_matches_numpy_on_the_saved_logits(call, text, tmp_path):
    options = ["--ctx", 200, "--kv-window", 8]
    for kind in ["f16", "k3v2"]:
        call("eval", text[:900], *options, "--kv", kind, "--save-logits", tmp_path / kind)
    truth, other = log_softmax(tmp_path / "f16"), log_softmax(tmp_path / "k3v2")
    kl = (np.exp(truth) * (truth - other)).sum(axis=1)

    report = json.loads(call("eval", text[:900], *options, "--kv-compare", "k3v2,F16", "--json"))
    row, same = report["kv"]["k3v2"], report["kv"]["f16"]
    assert (report["tokens"], report["kv_window"]) == (len(kl), 8)
    assert row["bits"] == 166 * 8 / 512
    assert row["mean_kl"] == pytest.approx(kl.mean(), rel=1e-3)
    assert row["p99_kl"] == pytest.approx(np.quantile(kl, 0.99, method="inverted_cdf"), rel=1e-3)
    assert row["top1"] == (truth.argmax(axis=1) == other.argmax(axis=1)).mean()
    assert (same["mean_kl"], same["top1"], same["bits"]) == (0, 1, 16)
    assert same["perplexity"] == report["perplexity"]


def test_our_codec_loses_less_than_the_borrowed_ones(call, text):
    table = call("eval", text[:3000], "--kv-compare", ",".join(TYPES))
    kl = {row.split()[0]: float(row.split()[2]) for row in table.splitlines()[2:]}
    assert 0 == kl["f16"] < kl["q8"] < kl["k4v4"] < kl["k3v2"] < kl["turbo"] / 2 < kl["qjl"]


@pytest.mark.parametrize("kind", TYPES)
def test_drafts_change_no_reply(call, text, kind):
    options = ["--raw", "--temp", 0, "-n", 60, "--kv", kind, "--kv-window", 16]
    plain = call("run", text[:600], *options, "--draft", 0)
    assert len(plain) > 60
    assert call("run", text[:600], *options, "--draft", 3) == plain


@pytest.mark.parametrize("kind", ["q8", "k4v4", "k3v2"])
def test_a_planted_code_is_recalled(call, text, kind):
    lines = text[:3000].rpartition("\n")[0]
    prompt = f"The code is 7306.\n{lines}\nWhat is the code?"
    options = ["--no-think", "--temp", 0, "--kv", kind, "--kv-window", 0]
    assert call("run", prompt, *options) == "The code is 7306.\n"
