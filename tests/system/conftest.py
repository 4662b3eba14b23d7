"""Fixtures that every system test may use. Heavy imports belong in the tests that need them."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = Path(os.environ.get("GODWIT_BIN", ROOT / "build" / "godwit")).resolve()

# The package under test is the one beside the command, for child processes too.
PYTHON_PATH = [str(COMMAND.parent / "python"), str(ROOT / "examples"), str(ROOT / "bench")]
sys.path[:0] = PYTHON_PATH
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*PYTHON_PATH, os.getenv("PYTHONPATH")]))
# As an oracle, transformers should run its own plain code rather than kernels that it downloads.
os.environ["USE_HUB_KERNELS"] = "0"


def run(*words, status=0, stdin="", **options):
    """Runs a command, which must end with `status`. Unlike text mode, this keeps line ends."""
    done = subprocess.run(
        [str(word) for word in words],
        input=stdin.encode(),
        capture_output=True,
        check=False,
        **options,
    )
    done.stdout, done.stderr = (out.decode(errors="replace") for out in (done.stdout, done.stderr))
    assert done.returncode == status, done.stdout[-4000:] + done.stderr
    return done


@functools.cache
def has_gpu():
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    except OSError:
        return False
    return listing.returncode == 0 and "GPU " in listing.stdout


@pytest.fixture(scope="session")
def godwit():
    """The command under test."""
    assert COMMAND.is_file(), f"{COMMAND} is missing: build it, or set GODWIT_BIN"
    return COMMAND


@pytest.fixture(scope="session")
def shared():
    """An optional folder of models and tools that are not part of the repository."""
    path = Path(os.environ.get("GODWIT_SHARED", ROOT.parent / "shared")).resolve()
    if not path.is_dir():
        pytest.skip(f"{path} is absent")
    return path


@pytest.fixture(scope="session")
def tiny(shared):
    """A small trained model of Qwen3.8-Flash-Next's architecture."""
    return shared / "models" / "tiny-flash-next"


@pytest.fixture(scope="session")
def hub_model():
    """The snapshot folder of a small real model, fetched by the hub's own client."""
    hub = pytest.importorskip("huggingface_hub")
    needed = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    try:
        path = Path(hub.snapshot_download(HUB_MODEL, allow_patterns=needed))
    except OSError as error:
        pytest.skip(f"{HUB_MODEL} cannot be downloaded: {error}")
    if not all(any(path.glob(pattern)) for pattern in needed):
        pytest.skip(f"the hub is out of reach, and the cache has only part of {HUB_MODEL}")
    return path


@functools.cache
def listed_devices():
    return run(COMMAND, "devices").stdout.splitlines()


def need_vulkan():
    line = next(line for line in listed_devices() if line.startswith("vulkan"))
    if not line.startswith("vulkan:0") or "unusable" in line:
        pytest.skip(line)


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    """Each value of --device that this machine can run. Vulkan may be emulated and slow, so only
    the tests that ask for it get it."""
    if request.param == "vulkan":
        need_vulkan()
    if request.param == "cuda" and not has_gpu():
        pytest.skip("no NVIDIA GPU")
    return request.param
