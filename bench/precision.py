"""Measures what --precision fast loses against f32 on a text. Other options go to `godwit eval`.

It needs numpy and safetensors.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray


def evaluate(godwit: str | Path, words: list[str]) -> tuple[float, NDArray[np.float64]]:
    """The perplexity, and each row's log-probabilities."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "logits.safetensors"
        command = [str(godwit), "eval", *words, "--json", "--save-logits", str(file)]
        perplexity = json.loads(subprocess.check_output(command))["perplexity"]
        logits = safetensors.numpy.load_file(file)["logits"].astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return perplexity, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--godwit", default=Path(__file__).parents[1] / "build/godwit")
    options, words = parser.parse_known_args()
    exact_perplexity, exact = evaluate(options.godwit, [*words, "--precision", "f32"])
    perplexity, fast = evaluate(options.godwit, [*words, "--precision", "fast"])
    kl = (np.exp(exact) * (exact - fast)).sum(axis=1).mean()
    change = perplexity / exact_perplexity - 1
    print(f"{len(exact)} tokens: mean KL {kl:.2g}, perplexity {change:+.2%}")


if __name__ == "__main__":
    main()
