"""Measures what each type of cache loses, beside llama.cpp's caches, and plots it.

    kv_quality.py measure MODEL_FOLDER TEXT... [--peer] >> results.jsonl
    kv_quality.py recall TINY_FLASH_NEXT_FOLDER
    kv_quality.py plot results.jsonl docs/images/kv-quality.svg

It needs the packages of the system tests, and `plot` needs matplotlib.
"""

import argparse
import importlib
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[1]
TYPES = ["q8", "turbo", "qjl", "k4v4", "k3v2"]
WINDOWS = [128, 0]
CONTEXT = 2048
PEER = "llama.cpp q4_0"

Result = dict[str, Any]


def godwit(options: argparse.Namespace, command: str, text: str, *words: object) -> str:
    line = [options.godwit, command, "-m", options.model, *words]
    if command != "tokenize":
        line += ["--device", "cpu", "--threads", options.threads]
    return subprocess.check_output([str(word) for word in line], input=text, text=True)


def compare_ours(options: argparse.Namespace, ids: list[int]) -> Iterator[Result]:
    for window in WINDOWS:
        words = ["--ids", "-", "--ctx", CONTEXT, "--kv-window", window, "--json"]
        words += ["--quantize", "q8_0"] if options.q8_0 else []
        report = godwit(options, "eval", json.dumps(ids), *words, "--kv-compare", options.types)
        for kind, row in json.loads(report)["kv"].items():
            yield row | {"type": kind, "window": window}


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def compare_peer(options: argparse.Namespace, file: Path, ids: list[int]) -> Result:
    """llama.cpp's q4_0 cache against its own f16, which has no exact window."""
    llama_cpp = importlib.import_module("llama_cpp")
    peers = [
        llama_cpp.Llama(
            str(file),
            n_ctx=CONTEXT,
            n_threads_batch=options.threads,
            logits_all=True,
            flash_attn=True,
            type_k=kind,
            type_v=kind,
            verbose=False,
        )
        for kind in (llama_cpp.GGML_TYPE_F16, llama_cpp.GGML_TYPE_Q4_0)
    ]
    kl, agrees = [], []
    for start in range(0, len(ids), CONTEXT):
        for peer in peers:
            peer.reset()
            peer.eval(ids[start : start + CONTEXT])
        for row in range(peers[0].n_tokens):
            truth, other = (log_softmax(peer.scores[row]) for peer in peers)
            kl.append((np.exp(truth) * (truth - other)).sum())
            agrees.append(truth.argmax() == other.argmax())
    return {
        "type": PEER,
        "window": 0,
        "bits": 4.5,
        "mean_kl": np.mean(kl),
        "p99_kl": np.quantile(kl, 0.99, method="inverted_cdf"),
        "top1": np.mean(agrees),
    }


def measure(options: argparse.Namespace) -> None:
    sys.path.append(str(ROOT / "tests" / "system"))
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "model.gguf"
        if options.peer:
            export = importlib.import_module("gguf_export")
            encode = export.as_type(export.gguf.GGMLQuantizationType.Q8_0) if options.q8_0 else None
            export.export(options.model, file, encode)
        for path in options.texts:
            ids = json.loads(godwit(options, "tokenize", path.read_text()))[: options.tokens]
            rows = [compare_peer(options, file, ids)] if options.peer else []
            for row in [*rows, *compare_ours(options, ids)]:
                where = {"model": options.model.name, "text": path.stem, "tokens": len(ids)}
                print(json.dumps(where | row), flush=True)


def recall(options: argparse.Namespace) -> None:
    """Plants a code before 300 to 3,100 tokens of filler, and asks for it."""
    filler = (options.model / "heldout.txt").read_text()
    draws = random.Random(0)
    cases = [(draws.randrange(1000, 10000), draws.randrange(900, len(filler))) for _ in range(10)]
    for kind in ["f16", *TYPES]:
        for window in WINDOWS:
            right = 0
            for code, length in cases:
                lines = filler[:length].rpartition("\n")[0]
                prompt = f"The code is {code}.\n{lines}\nWhat is the code?"
                words = ["-f", "-", "--no-think", "--temp", 0, "-n", 16, "--draft", 0]
                reply = godwit(options, "run", prompt, *words, "--kv", kind, "--kv-window", window)
                right += reply == f"The code is {code}.\n"
            print(f"{kind}, window {window}: {right} of {len(cases)}", flush=True)


def plot(options: argparse.Namespace) -> None:
    from matplotlib import pyplot

    results = [json.loads(line) for line in options.results.read_text().splitlines()]
    models = list(dict.fromkeys(row["model"] for row in results))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "godwit"})
    figure, panels = pyplot.subplots(1, len(models), figsize=(12, 4), layout="constrained")
    for panel, model in zip(np.atleast_1d(panels), models, strict=True):
        for colour, kind in enumerate([*TYPES, PEER]):
            for window in WINDOWS:
                point = (model, kind, window)
                rows = [r for r in results if (r["model"], r["type"], r["window"]) == point]
                if not rows:
                    continue
                at = (rows[0]["bits"], np.mean([row["mean_kl"] for row in rows]))
                panel.plot(*at, "o", color=f"C{colour}", fillstyle="full" if window else "none")
                panel.annotate(kind, at, (7, -3), textcoords="offset points", color=f"C{colour}")
        panel.set(title=model, xlabel="Bits per element", xlim=(2, 9.5), yscale="log")
        panel.set_ylabel("Mean KL divergence from 16 bits")
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Filled: with the exact window. Hollow: without.", fontsize="medium")
    figure.savefig(options.image, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--godwit", default=ROOT / "build" / "godwit")
    parser.add_argument("--threads", type=int, default=1)
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__) for run in (measure, recall, plot)}
    for run, command in parsers.items():
        command.set_defaults(run=run)
    parsers[measure].add_argument("model", type=Path)
    parsers[measure].add_argument("texts", type=Path, nargs="+")
    parsers[measure].add_argument("--tokens", type=int, default=8192, help="from each text")
    parsers[measure].add_argument("--types", default=",".join(TYPES))
    parsers[measure].add_argument("--q8_0", action="store_true", help="quantise the weights")
    parsers[measure].add_argument("--peer", action="store_true", help="run llama.cpp too")
    parsers[recall].add_argument("model", type=Path)
    parsers[plot].add_argument("results", type=Path)
    parsers[plot].add_argument("image", type=Path)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
