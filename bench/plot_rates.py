"""Draws docs/images/rates.svg from the table of depths in docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parents[1] / "docs"
TABLE_ROW = re.compile(r"^\| (\d+) \| (\d+) \| ([\d.]+) \|", re.MULTILINE)


def main() -> None:
    rows = TABLE_ROW.findall((DOCS / "performance.md").read_text().replace(",", ""))
    depths, prefill, decode = (
        [float(cell) for cell in column] for column in zip(*rows, strict=True)
    )

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "godwit"})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3), layout="constrained")
    figure.suptitle("Qwen3.8-Flash-Next with random weights, one H100")
    for panel, phase, rates in zip(panels, ("Prefill", "Decode"), (prefill, decode), strict=True):
        panel.plot([depth / 1024 for depth in depths], rates, marker="o")
        panel.set(xlabel="Depth, K tokens", ylabel=f"{phase}, tokens/s", xticks=range(0, 257, 64))
        panel.set_ylim(0, 1.1 * max(rates))
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "rates.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
