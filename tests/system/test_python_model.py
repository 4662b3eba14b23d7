"""godwit.Model, against transformers and on a model whose every reply is known."""

import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import numpy as np
import pytest
import scripted
from conftest import need_vulkan

pytest.importorskip("godwit", reason="configure with -DGODWIT_PYTHON=ON")

from godwit import Error, Model, Reply

ENDLESS = "x"  # leads to "yxyx..." until the context is full


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.write_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def model(folder, device):
    with Model(folder, device=device, chunk=64) as loaded:
        yield loaded


def user(text):
    return [{"role": "user", "content": text}]


def test_logits_and_greedy_tokens_match_transformers(godwit, device):
    reference = checkpoints.reference(godwit, "qwen4_exp")
    ids, expected = reference.ids, reference.logits
    model = Model(reference.folder, device=device, precision="f32", ctx=200, chunk=64)
    assert (model.ctx, model.vocab_size) == (200, 512)
    assert model.device.startswith("CPU") == (device == "cpu")
    checkpoints.assert_exact(model.logits(ids), expected)
    checkpoints.assert_exact(model.logits(np.array(ids), last=80), expected[-80:])

    reply = model.generate(ids[:100], temperature=0, max_tokens=1)
    assert reply == Reply("", "", [expected[99].argmax()], "max_tokens")
    with pytest.raises(Error, match="tokenizer"):
        model.generate("The checkpoint has only weights.")


def test_a_trained_model_replies_as_in_transformers(tiny, device):
    model = Model(tiny, device=device, precision="f32", ctx=4096)
    cases = json.loads((tiny / "expected.json").read_text())["cases"]
    assert cases
    for case in cases:
        assert model.tokenize(case["prompt"]) == case["prompt_ids"]
        reply = model.generate(case["prompt"], temperature=0, max_tokens=case["max_new_tokens"])
        assert reply.text == case["greedy_text"].removesuffix("<|im_end|>"), case["name"]

    pieces = list(model.stream(user("Repeat: héllo 🎉"), seed=1))
    assert "".join(piece.text for piece in pieces) == "héllo 🎉"
    assert "".join(piece.reasoning for piece in pieces)
    direct = model.generate(user("Count to 3"), seed=1, template={"enable_thinking": False})
    assert (direct.text, direct.reasoning) == ("1, 2, 3", "")


def test_text_ids_and_messages_are_prompts(model):
    expected = Reply("bc", "", model.tokenize("bc"), "stop")
    assert model.generate("a") == expected
    assert model.generate(model.tokenize("a")) == expected
    assert model.generate(user("anything")) == expected
    assert str(expected) == "bc"
    assert model.detokenize(model.tokenize("é\0\r\n🎉")) == "é\0\r\n🎉"
    assert model.logits("xa").argmax(1).tolist() == model.tokenize("yb")


def test_only_a_chat_has_its_reasoning_split_off(model):
    reply = model.generate(user("t"))
    assert (reply.reasoning, reply.text) == ("r", "s")
    assert model.generate("t").text == "<think>r</think>s"


def test_a_reply_says_why_it_ended(model, folder):
    assert model.generate(ENDLESS, max_tokens=3).finish == "max_tokens"
    reply = Model(folder, device="cpu", ctx=4).generate(ENDLESS)
    assert (reply.text, reply.finish) == ("yxyx", "context")


def test_sampling_options_reach_the_sampler(model):
    def sample(**options):
        wild = {"temperature": 100, "top_k": 0, "top_p": 1, "seed": 1, "max_tokens": 12}
        return model.generate(ENDLESS, **wild | options).tokens

    greedy = model.tokenize("yx" * 6)
    assert sample() == sample() != sample(seed=2) != greedy
    for narrow in {"temperature": 0}, {"top_k": 1}, {"top_p": 0.001}, {"min_p": 0.99}:
        assert sample(**narrow) == greedy, narrow
    for penalty in "presence_penalty", "frequency_penalty":
        assert sample(temperature=0, **{penalty: 100}) != greedy, penalty
    assert sample(temperature=1) == greedy != sample(temperature=1, repetition_penalty=100)


def test_a_stream_adds_up_to_the_reply(model):
    pieces = list(model.stream(ENDLESS, max_tokens=300))
    assert "".join(piece.text for piece in pieces) == "yx" * 150
    assert [piece.finish for piece in pieces] == [None] * (len(pieces) - 1) + ["max_tokens"]


def test_closing_or_dropping_a_stream_frees_the_model(model):
    stream = model.stream(ENDLESS)
    assert next(stream).finish is None
    stream.close()
    assert model.generate("a").text == "bc"
    model.stream(ENDLESS)
    assert model.generate("a").text == "bc"


@pytest.mark.parametrize("work", ["generate", "logits"])
def test_ctrl_c_interrupts_and_leaves_the_model_usable(model, work):
    blocker = model.stream(ENDLESS) if work == "logits" else None
    if blocker:
        next(blocker)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        getattr(model, work)(ENDLESS)
    del blocker
    assert model.generate("a").text == "bc"


def test_threads_take_turns(model):
    with ThreadPoolExecutor(4) as threads:
        replies = threads.map(lambda text: model.generate(text, max_tokens=40).text, "axy" * 4)
    assert list(replies) == ["bc", "yx" * 20, "xy" * 20] * 4


def test_closing_a_model_ends_its_streams(folder):
    with Model(folder, device="cpu") as model:
        stream = model.stream(ENDLESS)
    with pytest.raises(Error, match=r"cancelled|interrupted"):
        list(stream)
    with pytest.raises(Error, match="the model is closed"):
        model.generate("a")


def test_a_program_may_fork_or_end_in_mid_reply(folder, device):
    script = f"""
import os, sys, godwit
model = godwit.Model(sys.argv[1], device={device!r}, threads=2)
if os.fork() == 0:
    try:
        model.generate("a")
    except godwit.Error as error:
        print(error, flush=True)
    sys.exit()
assert os.wait()[1] == 0
stream = model.stream({ENDLESS!r})
next(stream)
"""
    command = [sys.executable, "-W", "ignore", "-c", script, folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("a model does not survive fork()")


def test_a_vulkan_device_is_chosen_by_its_number(folder):
    for name in ["vulkan:", "vulkan:-1", "vulkan:0x", "vulkan:256", "cpu:0", "cpu\0", "metal"]:
        with pytest.raises(Error, match=r"^Model: device: expected auto\|cpu"):
            Model(folder, device=name)
    need_vulkan()
    with Model(folder, device="vulkan:0", ctx=64) as model:
        assert "(Vulkan)" in model.device
    with pytest.raises(Error, match="there is no Vulkan device 200"):
        Model(folder, device="vulkan:200")


def test_loading_warns_and_refuses_by_name(folder, tmp_path):
    with pytest.warns(UserWarning, match="past the 131072 tokens"):
        Model(folder, device="cpu", ctx=131_073)
    with pytest.raises(Error, match=re.escape(str(tmp_path))):
        Model(tmp_path)
    with pytest.raises(Error, match="gpu-memory"):
        Model(folder, gpu_memory=1000)
    for option in (
        "device",
        "precision",
        "quantize",
        "kv",
        "ngram_table",
        "ctx",
        "chunk",
        "threads",
        "yarn",
    ):
        with pytest.raises(Error, match=f"^Model: {option}: expected"):
            Model(folder, **{option: 0})
    with pytest.raises(Error, match=r"^Model: kv: expected 'f16' or .*, found '.udc80'"):
        Model(folder, kv="\udc80")
    with pytest.raises(Error, match="Model: model: a path cannot hold NUL"):
        Model(f"{folder}\0more")


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("", {}, Error, "the prompt is empty"),
        ([], {}, Error, "the prompt is empty"),
        ([0] * 131_073, {}, Error, "the prompt has 131073 tokens"),
        ([1, 2**40], {}, Error, "prompt: expected a number from 0 to 319"),
        (np.zeros((1, 2), int), {}, Error, "prompt: expected 1 axis"),
        (["a"], {}, TypeError, "prompt: expected token ids"),
        (b"a", {}, TypeError, "prompt: expected a sequence of token ids, found bytes"),
        ([{"content": "a"}], {}, TypeError, "prompt[0]['role']: expected str"),
        ([*user("a"), "b"], {}, TypeError, "prompt[1]: expected a dict"),
        (user(b"a"), {}, TypeError, "prompt[0]: Object of type bytes"),
        ("a\udc80", {}, Error, "prompt: expected Unicode text, found the surrogate U+DC80"),
        ([{"role": "user", "content": "\udc80"}], {}, Error, "prompt[0]: expected Unicode text"),
        ([{"role": "\udc80"}], {}, Error, "prompt[0]['role']: expected Unicode text"),
        ("a", {"template": {}}, Error, "template: it applies only to a list of messages"),
        ("a", {"top_p": 2}, Error, "stream: top_p: expected a number from 0 to 1"),
        ("a", {"temperature": np.nan}, Error, "temperature: expected a number"),
        ("a", {"max_tokens": 1.5}, TypeError, "max_tokens: expected an int"),
        ("a", {"temp": 1}, TypeError, "unexpected keyword argument 'temp'"),
    ],
)
def test_a_bad_request_is_refused_before_streaming(model, prompt, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        model.stream(prompt, **options)
