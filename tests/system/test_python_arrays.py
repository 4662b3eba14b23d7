"""How godwit.ops treats arrays, streams, graphs, threads and mistakes."""

import dataclasses
import multiprocessing
import re
import sys
import typing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import run

pytest.importorskip("godwit", reason="configure with -DGODWIT_PYTHON=ON")

from godwit import Error, ops
from godwit.ops import qjl, qsa, turboquant

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU")


def ones(*shape):
    return np.ones(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


@needs_gpu
def test_a_decoding_step_replays_from_a_graph():
    """The first use of CUDA in this file, so nothing has warmed the library up."""
    layout = turboquant.Layout(heads=2, capacity=4096, dim=128)
    signs = torch.from_numpy(turboquant.make_signs(0, 0, 128)).cuda()
    tokens = torch.randn(3000, 12, 128, device="cuda", dtype=torch.bfloat16)
    pooled = torch.randn(1024, 128, device="cuda", dtype=torch.bfloat16)

    def new_caches():
        sides = ["keys", "values"]
        return [signs.new_zeros(layout.bytes(side), dtype=torch.uint8) for side in sides]

    def step(x, position, keys, values):
        turboquant.encode(x[:, 8:10], "keys", layout, keys, signs, first_token=position)
        turboquant.encode(x[:, 10:], "values", layout, values, signs, first_token=position)
        end = position + len(x)
        out = turboquant.attend(x[-1:, :8], layout, keys, values, signs, end)
        return out, *qsa.select_blocks(x[-1:, :4], pooled, end)

    x, position, caches = tokens[:1].clone(), signs.new_zeros(1, dtype=torch.int32), new_caches()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step(x, position, *caches)
    assert not any(cache.any() for cache in caches)  # recorded, not run

    for t in range(len(tokens)):
        x.copy_(tokens[t : t + 1])
        position.fill_(t)
        graph.replay()
        if t in (0, 130, 2999):
            direct = step(tokens[: t + 1], torch.zeros_like(position), *new_caches())
            assert all(map(torch.equal, outputs, direct)), t


@needs_gpu
def test_a_recurrent_step_replays_from_a_graph():
    weight = ops.pack_weight(torch.randn(512, 256, device="cuda", dtype=torch.bfloat16))
    x, a, rate = torch.randn(1, 256).cuda(), torch.randn(1, 2).cuda(), -torch.rand(2).cuda()
    offsets, slots = torch.tensor([0, 1]).int().cuda(), torch.tensor([0]).int().cuda()

    def step(position, state):
        batch = ops.describe_batch(offsets, position, slots, rows=1)
        qkv = ops.linear(ops.norm(x, torch.ones_like(x[0])), weight)
        out = ops.gated_delta(batch, qkv, a, a, state, decay_rate=rate, a_bias=rate)
        position += 1
        return out

    recorded, direct = ((slots.clone(), x.new_zeros(1, 2, 128, 128)) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(*recorded)
    for _ in range(4):
        x.normal_()
        graph.replay()
        assert torch.equal(out, step(*direct))
    assert out.any()


@needs_gpu
def test_ops_run_on_the_current_stream_without_waiting():
    logits = torch.zeros(1, 1000, device="cuda")
    hot = torch.eye(1000, device="cuda")[77:78]
    ids = ops.argmax(logits)
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
        logits.copy_(hot)
        ops.argmax(logits, ids=ids)
    assert ids.item() == 0  # read on the default stream, while the other still sleeps
    stream.synchronize()
    assert ids.item() == 77


@needs_gpu
def test_devices_are_not_mixed():
    x = torch.ones(2, 8)
    with pytest.raises(Error, match="norm: gain: it is on the CPU, but x is on cuda:0"):
        ops.norm(x.cuda(), x[0])
    with ops.reference(), pytest.raises(Error, match="the reference runs only on the CPU"):
        ops.argmax(x.cuda())
    assert ops.argmax(x.pin_memory()).tolist() == [0, 0]


def test_views_are_read_and_written_where_they_lie(device):
    layout = turboquant.Layout(2, 5, 64)
    signs = torch.from_numpy(turboquant.make_signs(0, 0, 64)).to(device)
    wide = torch.randn(2, 9, 128, device=device, dtype=torch.bfloat16)
    view = wide[:, 4:, 1::2].transpose(0, 1)
    caches = torch.zeros(2, layout.bytes("values"), dtype=torch.uint8, device=device)
    turboquant.encode(view, "values", layout, caches[0], signs)
    turboquant.encode(view.contiguous(), "values", layout, second := caches[1].clone(), signs)
    assert second.any()
    assert torch.equal(caches[0], second)

    expected = wide.clone()
    expected[:, 4:, 1::2] = turboquant.decode("values", layout, second, signs, 5).transpose(0, 1)
    assert turboquant.decode("values", layout, second, signs, 5, out=view) is view
    assert torch.equal(wide, expected)


def test_numpy_views_may_be_reversed_broadcast_or_read_only():
    projection = qjl.make_projection()
    projection.flags.writeable = False
    q = np.random.default_rng(0).standard_normal((3, 128), np.float32)
    for view in q[::-1, ::-1], np.broadcast_to(q[0], q.shape), q.astype(np.float16):
        np.testing.assert_allclose(qjl.sketch(view, projection), view @ projection, atol=1e-4)


def test_a_matrix_may_start_at_any_row_of_a_quantised_one():
    rows = np.random.default_rng(0).integers(0, 64, (3, 34), np.uint8)
    whole = ops.linear(ones(1, 32), ops.pack_weight(rows, "q8_0"))
    assert np.array_equal(ops.linear(ones(1, 32), ops.pack_weight(rows[1:], "q8_0")), whole[:, 1:])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("token", [1, 21, 33])
def test_a_value_that_is_not_finite_reaches_no_earlier_row(bad, token):
    random = np.random.default_rng(0)
    q = random.standard_normal((40, 3, 8), np.float32)
    keys, values = random.standard_normal((2, 1, 1, 64, 8), np.float32)
    rows = ops.describe_batch(
        ints(0, 40), ints(0), ints(0), rows=40, phase="prefill", pages=ints([0])
    )
    expected = ops.attention(rows, q, keys, values)
    values[0, 0, token, 5] = expected[token:, :, 5] = bad
    np.testing.assert_array_equal(ops.attention(rows, q, keys, values), expected)


def test_frameworks_mix_on_the_cpu_and_gradients_are_not_tracked():
    out = ops.norm(torch.full((1, 8), 3.0, requires_grad=True), 2 * ones(8))
    assert not out.requires_grad
    torch.testing.assert_close(out, torch.full((1, 8), 2.0))


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_no_rows_give_no_rows(wrap):
    assert ops.linear(wrap(ones(0, 8)), ops.pack_weight(ones(3, 8))).shape == (0, 3)
    assert qsa.select_blocks(wrap(ones(0, 4, 8)), wrap(ones(0, 8)), 0)[0].shape == (0, 512)


def test_every_weight_type_has_its_name():
    with pytest.raises(Error) as refusal:
        ops.pack_weight(np.zeros((1, 8), np.uint8), "?")
    assert tuple(re.findall(r"'(\w+)'", str(refusal.value))) == typing.get_args(ops.WeightType)


def test_torch_is_not_imported():
    script = (
        "import sys, numpy, godwit; godwit.ops.argmax(numpy.ones((1, 2), 'f'));"
        "assert 'torch' not in sys.modules"
    )
    run(sys.executable, "-c", script)


def product(seed):
    x = np.random.default_rng(seed).standard_normal((64, 512), np.float32)
    return ops.linear(x, ops.pack_weight(x), phase="prefill").tobytes()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_children_get_the_same_bits():
    ops.set_threads(1)
    expected = list(map(product, range(8)))
    ops.set_threads(3)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(product, range(8))) == expected
    with multiprocessing.get_context("fork").Pool(2) as children:
        assert children.map_async(product, range(8)).get(timeout=300) == expected
    ops.set_threads(None)


X = ones(2, 8)
WEIGHT = ops.pack_weight(ones(3, 8))
LAYOUT = turboquant.Layout(1, 4, 32)
KEYS = np.zeros(LAYOUT.bytes("keys"), np.uint8)
SIGNS = turboquant.make_signs(0, 0, 32)
Q = ones(1, 1, 32)
CACHE = ones(2, 1, 4, 32)


def batch(position=0, slot=0, **options):
    return ops.describe_batch(ints(0, 1), ints(position), ints(slot), rows=1, **options)


def on_the_reference(function, *arguments):
    with ops.reference():
        function(*arguments)


def mix_experts(ids):
    square = ops.pack_weight(ones(8, 8))
    routed = dict.fromkeys(["gate", "up", "down"], ops.ExpertWeights([square] * 3))
    shared = dict.fromkeys(["shared_gate", "shared_up", "shared_down"], square)
    ops.experts(ones(1, 8), ints(ids), ones(1, 2), **routed, **shared, shared_logit=ones(1))


def two_sequences(**slots):
    both = ops.describe_batch(ints(0, 1, 2), ints(3, 3), ints(0, 1), rows=2)
    gates = {"decay_rate": -ones(1), "a_bias": ones(1)}
    return ops.gated_delta(
        both, ones(2, 6), ones(2, 1), ones(2, 1), ones(4, 1, 2, 2), **gates, **slots
    )


def test_sequences_may_start_from_one_slot_or_from_their_own_snapshots():
    expected = two_sequences()
    assert np.array_equal(two_sequences(source_slots=ints(2, 2)), expected)
    found = two_sequences(source_slots=ints(2, 3), snapshot_slots=ints(2, 3))
    assert np.array_equal(found, expected)


WRONG_TYPES = {
    "norm: x: expected a NumPy array or a PyTorch tensor, found list": lambda: ops.norm([1], X[0]),
    "norm: gain: expected a NumPy array or": lambda: ops.norm(X, 1.0),
    "norm: epsilon: expected a float, found str": lambda: ops.norm(X, X[0], epsilon="1"),
    "linear: weight: expected Weight, found ndarray": lambda: ops.linear(X, X),
    "route: used: expected an int, found float": lambda: ops.route(X, 2.0),
    "conv: batch: expected a Batch from describe_batch": lambda: ops.conv(X, X, X, X),
    "ExpertWeights: weights[1]: expected Weight": lambda: ops.ExpertWeights([WEIGHT, X]),
    "qsa.select_dense_mask: mask: expected an": lambda: qsa.select_dense_mask(Q, Q[0], ints(4)),
    "inspect_blob: blob: expected bytes, found str": lambda: turboquant.inspect_blob("TQK1"),
}
WRONG_VALUES = {
    "norm: x: expected 2 axes, found [8]": lambda: ops.norm(X[0], X[0]),
    "norm: gain: expected [8], found [7]": lambda: ops.norm(X, ones(7)),
    "norm: epsilon must be finite and at least 0": lambda: ops.norm(X, X[0], epsilon=-1),
    "norm: gain is missing": lambda: ops.norm(X, None),
    "norm: gain: it has 5 axes": lambda: ops.norm(X, ones(1, 1, 1, 1, 8)),
    "norm: x: no op takes elements of float64": lambda: ops.norm(X.astype(float), X[0]),
    "norm: x: its element type, byte order": lambda: ops.norm(X.astype(">f4"), X[0]),
    "norm: x: expected f32, found f16": lambda: ops.norm(X.astype(np.float16), X[0]),
    "norm: x must be contiguous": lambda: ops.norm(ones(8, 2).T, X[0]),
    "norm: gain: ": lambda: ops.norm(X, torch.ones(8, device="meta")),
    "norm: out: expected [2, 8], found [3, 8]": lambda: ops.norm(X, X[0], out=ones(3, 8)),
    "norm: out: it overlaps x": lambda: ops.norm(X, ones(8), out=X),
    "norm: out: it is read-only": lambda: ops.norm(X, X[0], out=np.broadcast_to(ones(8), (2, 8))),
    "linear: phase: expected 'decode' or 'prefill'": lambda: ops.linear(X, WEIGHT, phase="both"),
    "linear: precision: expected 'fast' or": lambda: ops.linear(X, WEIGHT, precision="\udc80"),
    "pack_weight: type: expected": lambda: ops.pack_weight(X, "f32\0"),
    "linear: weight: it was packed for \\udc80": lambda: ops.linear(
        X, dataclasses.replace(WEIGHT, packed_for="\udc80")
    ),
    "linear: weight: expected [3, 16], found [3, 8]": lambda: ops.linear(ones(2, 16), WEIGHT),
    "linear: weight: it was packed for cpu": lambda: on_the_reference(ops.linear, X, WEIGHT),
    "pack_weight: stored: the matrix has 7 columns": lambda: ops.pack_weight(ones(2, 7)),
    "pack_weight: type: expected 'f32' or": lambda: ops.pack_weight(X.view(np.uint8)),
    "pack_weight: stored: rows of 32 bytes": lambda: ops.pack_weight(X.view(np.uint8), "q8_0"),
    "pack_weight: stored: floats are packed as they are": lambda: ops.pack_weight(X, "q8_0"),
    "ExpertWeights: weights[1]: expected f32 [3, 8]": lambda: ops.ExpertWeights(
        [WEIGHT, ops.pack_weight(X)]
    ),
    "route: used: expected a number from 1 to 8, found 9": lambda: ops.route(X, 9),
    "experts: ids holds 3, which is outside 0 to 2": lambda: mix_experts([0, 3]),
    "experts: a row of ids holds 1 twice": lambda: mix_experts([1, 1]),
    "describe_batch: positions holds -1": lambda: batch(position=-1),
    "describe_batch: row_offsets must rise": lambda: ops.describe_batch(
        ints(0, 9), ints(0), ints(0), rows=1
    ),
    "conv: the batch uses slot 5": lambda: ops.conv(
        batch(slot=5), X[:1], ones(8, 2), ones(1, 2, 8)
    ),
    "gated_delta: source_slots holds 0, which another": lambda: two_sequences(
        source_slots=ints(0, 0)
    ),
    "gated_delta: source_slots holds 2, which another": lambda: two_sequences(
        source_slots=ints(2, 1), snapshot_slots=ints(-1, 2)
    ),
    "gated_delta: snapshot_slots holds 1, which another": lambda: two_sequences(
        snapshot_slots=ints(1, -1)
    ),
    "gated_delta: snapshot_slots holds 2, which another": lambda: two_sequences(
        snapshot_slots=ints(2, 2)
    ),
    "prepare_attention: q: expected f32, found f16": lambda: ops.prepare_attention(
        batch(pages=ints([0])), Q.astype(np.float16), Q, Q, CACHE, CACHE.copy()
    ),
    "attention: a row of block_ids holds 1 twice": lambda: ops.attention(
        batch(position=3, pages=ints([0])), Q, CACHE, CACHE, block_ids=ints([1, 1]), block_tokens=1
    ),
    "attention: batch.pages holds 2": lambda: ops.attention(
        batch(pages=ints([2])), Q, CACHE, CACHE
    ),
    "attention: a sequence has 5 tokens": lambda: ops.attention(
        batch(position=4, pages=ints([0])), Q, CACHE, CACHE
    ),
    "qsa.select_blocks: top_k: expected": lambda: qsa.select_blocks(Q, Q[0], 4, top_k=513),
    "qsa.select_blocks: total_tokens: expected a number from 1": lambda: qsa.select_blocks(
        Q, Q[0], 0
    ),
    "qsa.select_blocks: total_tokens: expected an int, or an array of one int32": (
        lambda: qsa.select_blocks(Q, Q[0], np.array([4]))
    ),
    "qsa.select_blocks: q has rows of more than 2^30": lambda: qsa.select_blocks(
        np.broadcast_to(ones(1), (1, 2**31 - 1, 1)), ones(1, 1), 4
    ),
    "turboquant.encode: first_token: 1 tokens from 4": lambda: turboquant.encode(
        Q, "keys", LAYOUT, KEYS, SIGNS, first_token=ints(4)
    ),
    "turboquant.encode: cache: expected": lambda: turboquant.encode(
        Q, "values", LAYOUT, KEYS, SIGNS
    ),
    "layout.dim must be 32, 64": lambda: turboquant.Layout(1, 4, 96),
    "blob: 4 bytes are too few": lambda: turboquant.inspect_blob(b"TQK1"),
    "inspect_blob: blob: expected contiguous": lambda: turboquant.inspect_blob(
        memoryview(bytes(64))[::2]
    ),
    "set_threads: threads: expected a number from 1": lambda: ops.set_threads(0),
}


@pytest.mark.parametrize("start", [*WRONG_TYPES, *WRONG_VALUES])
def test_an_error_names_the_argument(start):
    with pytest.raises(TypeError if start in WRONG_TYPES else Error, match="^" + re.escape(start)):
        (WRONG_TYPES | WRONG_VALUES)[start]()
