"""The conformance tests must pass vectors of any seed and size, and fail on one wrong value.

GODWIT_TRIALS multiplies the number of folders and of wrong values that are tried.
"""

import json
import math
import os
import random
import struct
import subprocess
from collections import defaultdict

import pytest
from codec_vectors import make_files

TESTS = {
    "tq_d64.json": "TurboQuantVectors.HeadsOf64",
    "tq_d128.json": "TurboQuantVectors.HeadsOf128",
    "tq_d256.json": "TurboQuantVectors.HeadsOf256",
    "tq_edges.json": "TurboQuantVectors.Edges",
    "qjl_a.json": "QjlVectors.FirstCache",
    "qjl_b.json": "QjlVectors.SecondCache",
    "qjl_projection.json": "QjlVectors.Projection",
    "qjl_upstream_fixture.json": "QjlVectors.PublishedFixture",
    "qsa_select.json": "QsaConformance.EveryCase",
}
DESCRIPTIONS = {"origin", "about", "name", "note"}
# A small change to one of these may rightly change no result.
INPUTS = {"seed", "layer", "scale", "k", "v", "q", "x", "weights", "blob", "k_blocks"}
TRIALS = int(os.environ.get("GODWIT_TRIALS", "1"))
HOST_DEVICES = ["reference", "cpu_portable"]
# Twice what the conformance tests allow a float.
SHARE = 2e-5


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path


def at(value, path):
    for key in path:
        value = value[key]
    return value


def expected_fields(name, vectors):
    """The paths to each expected field's values."""
    fields = defaultdict(list)
    for path in leaves(vectors):
        keys = tuple(key for key in path if isinstance(key, str))
        if name == "qsa_select.json" and "expected" not in keys:
            continue
        is_input = keys[-1] in INPUTS or (keys[-1] == "q_sketch" and "q" not in vectors)
        if not is_input and keys[-1] not in DESCRIPTIONS:
            fields[keys].append(path)
    return fields


def magnitude(name, vectors, path):
    """What a float's tolerance is a share of, or 0 for one that must be exact."""
    field, *index = path
    if field in ("q_rot", "q_jl", "out", "k_dequant", "q_sketch", "get_rows"):
        return max(map(abs, at(vectors, path[:-1])))
    if field == "q_jl_sum":
        return math.hypot(*vectors["q"][index[0]])
    if field not in ("scores", "mul_mv", "expected_scores"):
        return 0
    tokens, group = vectors["n_tokens"], vectors["n_heads"] // vectors["n_kv_heads"]
    query, token = index if field == "scores" else divmod(index[0], tokens)
    head = query // group
    if field == "expected_scores":  # a sketch is about 16 times as long as its query
        norm = bytes([0, 0, *vectors["k_blocks"][34 * (head * tokens + token) + 32 :][:2]])
        sketch = vectors["q_sketch"][256 * query :][:256]
        return math.hypot(*sketch) / 16 * struct.unpack("f", norm)[0]
    if field == "mul_mv":
        query, head = 0, query
    key = vectors["k"][token][head] if name.startswith("tq") else vectors["k"][head][token]
    return vectors.get("scale", 1) * math.hypot(*vectors["q"][query]) * math.hypot(*key)


def slightly_wrong(value, size, rng):
    if isinstance(value, bool):
        return not value
    if size > 0:
        return value + rng.choice([-1, 1]) * SHARE * size
    if isinstance(value, int):
        return value ^ 1
    if isinstance(value, float):  # the next f32
        return struct.unpack(
            "f", struct.pack("I", struct.unpack("I", struct.pack("f", value))[0] ^ 1)
        )[0]
    place = rng.randrange(len(value))
    return value[:place] + ("1" if value[place] == "0" else "0") + value[place + 1 :]


class Folder:
    """A folder of vectors, and the conformance tests' verdict on it."""

    def __init__(self, program, path):
        self.program, self.path = program, path

    def write(self, name, vectors):
        (self.path / name).write_text(json.dumps(vectors))

    def check(self, tests="*"):
        done = subprocess.run(
            [self.program, "--gtest_brief=1", f"--gtest_filter={tests}"],
            env={**os.environ, "GODWIT_VECTORS": str(self.path)},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode in (0, 1), done.stdout + done.stderr
        assert "[==========] 0 tests" not in done.stdout
        return done

    def accepts(self, name, vectors, device="reference"):
        self.write(name, vectors)
        return self.check(f"On/{TESTS[name]}/{device}").returncode == 0

    def unnoticed_changes(self, name, vectors, pick):
        """Spoils, one at a time, the values that `pick(paths, rng)` takes from each field."""
        assert all(self.accepts(name, vectors, device) for device in HOST_DEVICES)
        rng = random.Random(name)
        unnoticed = []
        for paths in expected_fields(name, vectors).values():
            for path in dict.fromkeys(pick(paths, rng)):
                parent, right = at(vectors, path[:-1]), at(vectors, path)
                parent[path[-1]] = slightly_wrong(right, magnitude(name, vectors, path), rng)
                if self.accepts(name, vectors, rng.choice(HOST_DEVICES)):
                    unnoticed.append(path)
                parent[path[-1]] = right
        return unnoticed


@pytest.fixture
def folder(godwit, tmp_path):
    return Folder(godwit.parent / "tests" / "conformance_test", tmp_path)


@pytest.fixture(scope="module")
def small_files():
    return make_files(seed=0, limit=2)


@pytest.fixture(params=TESTS)
def name(request):
    return request.param


@pytest.mark.parametrize("limit", [1, 4, 8])
@pytest.mark.parametrize("seed", range(TRIALS))
def test_other_seeds_and_sizes_pass_on_every_device(folder, seed, limit):
    for name, vectors in make_files([seed, limit], limit).items():
        folder.write(name, vectors)
    # Each run on Vulkan compiles its pipelines anew, which takes seconds on a software driver.
    done = folder.check("*" if limit == 8 else "-*/vulkan*")
    assert done.returncode == 0, done.stdout


def test_a_wrong_value_at_either_end_of_a_field_fails(folder, small_files, name):
    def ends(paths, _):
        return paths[0], paths[-1]

    assert folder.unnoticed_changes(name, small_files[name], ends) == []


def test_a_wrong_value_in_the_golden_vectors_fails(folder, shared, name):
    def some(paths, rng):
        return rng.choices(paths, k=TRIALS)

    vectors = json.loads((shared / "vectors" / name).read_text())
    if "cases" in vectors:  # these stand alone, and the few long ones would take most of the time
        vectors["cases"] = [case for case in vectors["cases"] if case["top_k"] < 512]
    assert folder.unnoticed_changes(name, vectors, some) == []


def test_a_missing_value_fails(folder, small_files, name):
    for paths in expected_fields(name, small_files[name]).values():
        *parent, last = paths[-1]
        clipped = json.loads(json.dumps(small_files[name]))
        del at(clipped, parent)[last]
        assert not folder.accepts(name, clipped), paths[-1]


def test_a_field_that_nothing_checks_fails(folder, small_files, name):
    assert not folder.accepts(name, small_files[name] | {"more_scores": [1.5]})


def test_a_missing_file_fails(folder, name):
    done = folder.check(f"On/{TESTS[name]}/reference")
    assert done.returncode == 1
    assert name in done.stdout


def test_a_file_that_nothing_checks_fails(folder, small_files):
    for name, vectors in small_files.items():
        folder.write(name, vectors)
    assert folder.check("-On/*").returncode == 0
    folder.write("tq_d512.json", small_files["tq_d256.json"])
    done = folder.check("-On/*")
    assert done.returncode == 1
    assert "tq_d512.json" in done.stdout
