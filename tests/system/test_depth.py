"""Long sequences, where offsets pass 32 bits and selection drops nearly every block.

transformers is too slow there, so the reference is godwit's own f32 path.
"""

import json

import numpy as np
from checkpoints import assert_typical_row_close
from conftest import run
from safetensors import safe_open

# Either side of where a square, a grid and a 10,240-wide offset overflow.
POSITIONS = {"cpu": [2_052, 8_192], "cuda": [2_052, 8_192, 46_341, 65_536, 209_716, 262_080]}
WINDOW = 64


def test_logits_stay_right_at_depth(godwit, tiny, device, tmp_path):
    tokenized = run(godwit, "tokenize", "-m", tiny, stdin=(tiny / "heldout.txt").read_text())
    length = POSITIONS[device][-1] + WINDOW
    ids = tmp_path / "ids.json"
    ids.write_text(json.dumps(np.resize(json.loads(tokenized.stdout), length).tolist()))

    def windows(precision, chunk):
        saved = tmp_path / "logits.safetensors"
        options = ["--device", device, "--precision", precision, "--chunk", chunk, "--ctx", length]
        run(godwit, "eval", "-m", tiny, "--ids", ids, "--save-logits", saved, *options)
        with safe_open(saved, "np") as file:
            logits = file.get_slice("logits")
            return np.stack([logits[at - WINDOW : at + WINDOW] for at in POSITIONS[device]])

    exact = windows("f32", 4096)
    fast = windows("fast", 8192)
    assert np.array_equal(fast, windows("fast", 1024))
    # A block or expert chosen differently moves a row far, so the typical row is what is judged.
    for found, expected in zip(fast, exact, strict=True):
        assert_typical_row_close(found, expected)
