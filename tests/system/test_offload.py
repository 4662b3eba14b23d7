"""Expert offload as the commands show it. The engine's tests compare its replies."""

import json
import re

import pytest
from conftest import run

MIB = 2**20


@pytest.mark.parametrize("device", ["cpu", "cuda", "vulkan"], indirect=True)
def test_a_limit_offloads_experts(godwit, tiny, device):
    model = ["-m", tiny, "--device", device, "--ctx", 16]
    options = [*model, "--draft", 0]
    whole = run(godwit, "inspect", *options).stdout
    assert "projected from bytes and not measured" in whole
    assert "offloaded" not in whole
    timing = ["-p", 0, "-n", 2]
    assert "--skew measures" in run(godwit, "bench", *options, *timing, "--skew", status=1).stderr

    # The experts take 3 MiB, and the embedding 1.
    total = float(re.findall(r"total +([\d.]+) MiB", whole)[0])
    options += ["--gpu-memory", f"{total - 2.3}M"]
    if device == "cpu":
        assert "--gpu-memory allows" in run(godwit, "inspect", *options, status=1).stderr
        return
    listing = run(godwit, "inspect", *options).stdout
    assert "3.0 MiB on the host, pinned: the experts of 4 layers" in listing
    assert re.search("embedding +1.0 MiB on the host, pinned", listing)
    assert re.search("shared +.* of scratch and workspace", listing)
    cached = int(re.findall(r"cached experts +(\d) of each such layer's 8", listing)[0])
    assert 4 <= cached < 8
    assert f"if {cached / 8:.0%} of experts are cached" in listing
    (report,) = json.loads(run(godwit, "bench", *options, *timing, "--json").stdout)
    assert 0 < report["expert_hit_rate"] < 1
    assert 0 < report["link_bytes_per_token"] < 3 * MIB
    assert report["link_bytes_per_s"] > 0


@pytest.mark.parametrize("device", ["cuda", "vulkan"], indirect=True)
def test_a_limit_changes_no_token(godwit, tiny, device):
    model = ["-m", tiny, "--device", device, "--ctx", 16]
    options = [*model, "--draft", 0]
    total = float(re.findall(r"total +([\d.]+) MiB", run(godwit, "inspect", *options).stdout)[0])
    reply = ["run", *options, "--raw", "-p", "Once upon a", "-n", 6, "--seed", 1]
    limit = ["--gpu-memory", f"{total - 2.3}M"]
    assert "cached experts" in run(godwit, "inspect", *options, *limit).stdout
    whole, offloaded = run(godwit, *reply), run(godwit, *reply, *limit)
    assert "warning" not in offloaded.stderr
    assert offloaded.stdout == whole.stdout != ""


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_context_counts_against_a_limit(godwit, tiny, device):
    options = ["-m", tiny, "--device", device, "--ctx", 16]
    timing = ["bench", *options, "-p", 0, "-n", 2, "--json"]
    done = run(godwit, *timing, "--gpu-memory", "1G")
    assert "warning" not in done.stderr
    # The model takes 16 MiB, staging 64, and a context at least 100.
    assert json.loads(done.stdout)[0]["peak_bytes"] > 180 * MIB

    # A limit that leaves too little for this driver gets a warning.
    listing = run(godwit, "inspect", *options).stdout
    reserve = float(re.findall(r"reserve +([\d.]+) MiB", listing)[0])
    small = run(godwit, *timing, "--gpu-memory", "600M")
    assert reserve < 600 or "only 600.0 MiB is available" in small.stderr
