"""The commands as a user meets them, on a model whose every reply is known."""

import json
import math
import os
import pty
import re
import select
import shutil
import signal
import subprocess

import pytest
import safetensors.numpy
import tokenizers
from checkpoints import QWEN4_EXP, reference
from scripted import WIDTH, write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture
def call(godwit):
    def run(*words, status=0, stdin=b"", stdout=subprocess.PIPE):
        command = [godwit, *map(str, words)]
        result = subprocess.run(
            command, input=stdin, stdout=stdout, stderr=subprocess.PIPE, timeout=600, check=False
        )
        assert result.returncode == status, result.stderr
        if status != 0:
            assert result.stderr.count(b"\n") == 1, result.stderr
        return result

    return run


class Terminal:
    """The command with a pseudo-terminal for all three streams."""

    def __init__(self, *words):
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.execve(words[0], [str(word) for word in words], os.environ | {"TERM": "xterm"})
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.fd)  # hangs up on the command if it still runs

    def type(self, keys):
        os.write(self.fd, keys)

    def expect(self, text):
        """Everything up to and including the next `text`."""
        while text not in self.unread:
            assert select.select([self.fd], [], [], 120)[0], self.unread[-200:]
            self.unread += os.read(self.fd, 1 << 16)
        before, _, self.unread = self.unread.partition(text)
        return before + text

    def status(self):
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def prompt_tokens(result):
    return [int(count) for count in re.findall(rb"prompt: (\d+) tokens", result.stderr)]


@pytest.mark.parametrize(
    "command", ["run", "serve", "eval", "bench", "tokenize", "inspect", "pull"]
)
def test_help(call, command):
    assert command.encode() in call("--help").stdout
    assert b"MODEL" in call(command, "--help").stdout


def test_version(call):
    assert re.fullmatch(rb"godwit \d+\.\d+\.\d+\n", call("--version").stdout)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("", "command"),
        ("fly -m M", "'fly' is not a command"),
        ("run --modle M", "--modle"),
        ("run", "--model"),
        ("run -m M --colour", "--colour"),
        ("run -m M -p a -f b", "--file"),
        ("run -m M --raw --system a", "--raw"),
        ("run -m M -n 0", "--max-tokens"),
        ("run -m M --temp nan", "--temp"),
        ("run -m M --temp -1", "--temp"),
        ("run -m M --top-p 1.5", "--top-p"),
        ("run -m M --seed -1", "--seed"),
        ("run -m M --ctx 99999999999999999999", "--ctx"),
        ("run -m M --chunk 1.5", "--chunk"),
        ("run -m M --threads 1000000", "--threads"),
        ("run -m M --device tpu", "auto|cpu|cuda"),
        ("run -m M --quantize q2_k", "q8_0|q4_0"),
        ("run -m M --kv q4_0", "f16|q8|turbo|qjl|k4v4|k3v2"),
        ("run -m M --kv-window -1", "--kv-window"),
        ("eval -m M -f a --kv-compare k4v4,", "k3v2"),
        ("eval -m M -f a --kv-compare k4v4 --kv q8", "--kv-compare"),
        ("run -m M --draft 16", "--draft"),
        ("run -m M --gpu-memory lots", "--gpu-memory"),
        ("run -m M --gpu-memory 4X", "--gpu-memory"),
        ("eval -m M", "--ids"),
        ("eval -m M --ids a -f b", "--ids"),
        ("bench", "--random"),
        ("bench -m M --random C", "--random"),
        ("bench -m M --mix q8_0", "--random"),
        ("bench --random C -d 1,x", "--depth"),
        ("bench --random C --batch 0", "--batch"),
        ("pull", "MODEL"),
    ],
)
def test_wrong_usage(call, line, named):
    result = call(*line.split(), status=2)
    assert named.encode() in result.stderr
    assert result.stdout == b""


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--api-key", "", "expected a key"),
        ("--api-key", "s3cret\r", "the key has a line break"),
        ("--api-key", "s3cret ", "the key has a line break or ends in white space"),
        ("--host", "", "expected an address"),
        ("--cache-dir", "", "expected a path"),
    ],
)
def test_an_unusable_word_is_refused_as_what_it_is(call, model, option, value, message):
    result = call("serve", "-m", model, "--port", 0, option, value, status=2)
    assert f"{option}: {message}".encode() in result.stderr
    assert b"s3cret" not in result.stderr


def test_the_answer_alone_goes_to_stdout(call, model, device):
    result = call("run", "-m", model, "--device", device, "--kv", "f16", "--draft", "0", "-p", "t")
    assert result.stdout == b"s\n"
    assert result.stderr.startswith(b"r\n\n[prompt: 8 tokens")
    assert call("run", "-m", model, "--raw", "-p", "t").stdout == b"<think>r</think>s"


def test_a_reply_says_what_cut_it_short(call, model):
    limited = call("run", "-m", model, "--raw", "-p", "x", "-n", 5)
    assert (limited.stdout, b"stopped by -n" in limited.stderr) == (b"yxyxy", True)
    full = call("run", "-m", model, "--raw", "-p", "x", "--ctx", 3)
    assert (full.stdout, b"context of 3 is full" in full.stderr) == (b"yxy", True)


def test_sampling_options(call, model):
    def reply(*options):
        return call("run", "-m", model, "--raw", "-p", "x", "-n", 8, *options).stdout

    hot = ["--temp", 50, "--top-k", 0, "--top-p", 1, "--seed"]
    assert reply(*hot, 1) == reply(*hot, 1) != reply(*hot, 2)
    for narrowing in (["--min-p", 0.9], ["--top-k", 1], ["--top-p", 0]):
        assert reply("--temp", 50, *narrowing) == b"yxyxyxyx"
    assert not reply("--temp", 0, "--presence-penalty", 100).startswith(b"yxy")
    assert not reply("--temp", 0, "--frequency-penalty", 20).startswith(b"yxyxy")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def test_prompt_files_keep_their_bytes(call, model, tmp_path, encoding):
    text = "é\r\n\0🦤 a"
    mark = "\ufeff" if encoding.startswith("utf-16") else ""
    (tmp_path / "prompt").write_bytes((mark + text).encode(encoding))
    result = call("run", "-m", model, "--raw", "-f", tmp_path / "prompt")
    assert (result.stdout, prompt_tokens(result)) == (b"bc", [len(text.encode())])


def test_stdin_keeps_its_bytes(call, model):
    text = "\ufeffé\r\n\0 a"
    oracle = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    printed = call("tokenize", "-m", model, stdin=text.encode()).stdout
    assert json.loads(printed) == oracle.encode(text).ids
    assert json.loads(call("tokenize", "-m", model).stdout) == []
    for source in (["-f", "-"], []):
        result = call("run", "-m", model, "--raw", *source, stdin=text.encode())
        assert (result.stdout, prompt_tokens(result)) == (b"bc", [len(text.encode())])


def test_a_piped_chat_takes_a_turn_from_each_line_and_reuses_the_last(call, model, device):
    result = call("run", "-m", model, "--device", device, "--system", "S" * 64, stdin=b"a\r\n\nb")
    assert result.stdout == b"bc\nc\n"
    first = 64 + len("system:|user:a=a")
    assert prompt_tokens(result) == [first, first + len("assistant:bc|user:b=b")]
    assert b"(64 reused)" in result.stderr


def test_ctrl_c_stops_a_reply_and_keeps_the_chat(godwit, model):
    with Terminal(godwit, "run", "-m", model, "--system", "S" * 64) as chat:
        chat.expect(b"> ")
        chat.type(b"a\n")
        assert b"bc\r\n" in chat.expect(b"> ")
        chat.type(b"x\n")
        chat.expect(b"yxyxyx")
        chat.type(b"\x03")
        assert b"interrupted" in chat.expect(b"> ")
        chat.type(b"t\n")
        reply = chat.expect(b"> ")
        assert b"\x1b[2mr\x1b[0m" in reply
        assert b"reused" in reply
        chat.type(b"\x04")
        assert chat.status() == 0


def test_ctrl_c_ends_a_single_reply_as_a_signal(godwit, model):
    with Terminal(godwit, "run", "-m", model, "-p", "x") as run:
        run.expect(b"yxyx")
        run.type(b"\x03")
        run.expect(b"interrupted")
        assert run.status() == -signal.SIGINT


def test_a_turn_that_does_not_fit_keeps_the_chat(godwit, model):
    with Terminal(godwit, "run", "-m", model, "--ctx", 20) as chat:
        chat.expect(b"> ")
        chat.type(b"a" * 30 + b"\n")
        assert b"37 tokens, and the context holds 20" in chat.expect(b"> ")
        chat.type(b"a\n")
        assert b"bc\r\n" in chat.expect(b"> ")


def test_output_cannot_steer_a_terminal(godwit, call, model):
    with Terminal(godwit, "run", "-m", model, "-p", "e") as run:
        assert rb"\x1b[2J" in run.expect(b"prompt:")
    assert call("run", "-m", model, "-p", "e").stdout == b"\x1b[2J\n"


def test_a_stdout_that_takes_nothing_is_an_error(godwit, call, model):
    with open("/dev/full", "wb") as full:
        for words in (["run", "-p", "a"], ["tokenize"], ["inspect"]):
            assert b"No space" in call(*words, "-m", model, status=1, stdout=full).stderr
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as broken:
        assert b"Broken pipe" in call("run", "-m", model, "-p", "x", status=1, stdout=broken).stderr
    closing = ["sh", "-c", '"$@" >&-', "sh", godwit, "run", "-m", model, "-p", "a"]
    closed = subprocess.run(closing, capture_output=True, check=False)
    assert (closed.returncode, closed.stderr) == (1, b"godwit: stdout: Bad file descriptor\n")


def test_refusals_give_the_numbers(call, model, tmp_path):
    def refusal(*words):
        return call(*words, "-m", model, status=1).stderr.decode()

    (tmp_path / "long").write_text("a" * 101)
    too_long = refusal("run", "--raw", "-f", tmp_path / "long", "--ctx", 100)
    assert "long: the prompt has 101 tokens, and the context holds 100" in too_long
    assert "empty" in refusal("run", "--raw", "-p", "")
    assert "absent: No such file" in refusal("run", "-f", tmp_path / "absent")
    assert "--gpu-memory allows 512.0 KiB" in refusal("run", "-p", "a", "--gpu-memory", "0.5MiB")
    assert "sequence of 110" in refusal("bench", "-p", 10, "-n", 1, "-d", 100, "--ctx", 100)


def test_a_prompt_far_beyond_the_context_is_refused_from_its_start(call, model):
    for source in (["-f", "-"], ["--raw"], []):
        result = call("run", "-m", model, "--ctx", 40000, *source, stdin=b"a" * 2**22, status=1)
        assert b"131072 tokens in the first 128.0 KiB of 4.0 MiB" in result.stderr
        assert result.stderr.startswith(b"godwit: stdin: " if source else b"godwit: the prompt")


def test_a_chat_reports_a_stdin_that_cannot_be_read(godwit, model):
    closing = ["sh", "-c", '"$@" <&-', "sh", godwit, "run", "-m", model]
    closed = subprocess.run(closing, capture_output=True, check=False)
    assert (closed.returncode, closed.stderr) == (1, b"godwit: stdin: Bad file descriptor\n")


def test_eval_with_nothing_to_score(call, model, tmp_path):
    command = ["eval", "-m", model, "-f", "-"]
    assert b"stdin: expected at least 2" in call(*command, stdin=b"a", status=1).stderr
    saving = call(*command, "--save-logits", tmp_path / "logits", stdin=b"a")
    assert saving.stdout.startswith(b"perplexity undefined (0 tokens scored")


def test_quantizing_is_suggested_only_if_it_would_help(call, model):
    command = ["run", "-m", model, "-p", "a", "--gpu-memory", "1K"]
    assert call(*command, status=1).stderr.endswith(b"such as with --quantize q4_0\n")
    assert call(*command, "--quantize", "q4_0", status=1).stderr.endswith(b"a smaller model\n")


def test_a_folder_of_gguf_files_suggests_one(call, tmp_path):
    for name in ["config.json", "b.gguf", "a.gguf"]:
        (tmp_path / name).touch()
    result = call("run", "-m", tmp_path, "-p", "a", status=1)
    assert f"such as {tmp_path / 'a.gguf'},".encode() in result.stderr


def test_a_context_past_the_trained_length_warns(call, model):
    command = ["run", "-m", model, "-p", "a", "--ctx", (1 << 17) + 1]
    assert b"past the 131072 tokens" in call(*command).stderr
    assert b"warning" not in call(*command, "--yarn", 2).stderr


def test_eval_cuts_windows_and_saves_every_row(call, model, device, tmp_path):
    (tmp_path / "text").write_text("abcxyxy")
    saved = tmp_path / "logits.safetensors"
    command = ["eval", "-m", model, "--device", device, "--precision", "f32", "--json"]
    command += ["-f", tmp_path / "text"]
    report = json.loads(call(*command, "--ctx", 3, "--save-logits", saved).stdout)
    assert (report["tokens"], report["windows"], report["scored"]) == (7, 3, 4)
    assert report["perplexity"] == pytest.approx(1)
    logits = safetensors.numpy.load_file(saved)["logits"]
    assert logits.shape == (7, WIDTH)
    # As one window, the x that follows c costs the whole of a logit.
    whole = json.loads(call(*command).stdout)
    assert math.log(whole["perplexity"]) == pytest.approx(logits.max() / 6)


@pytest.mark.parametrize(
    "content", ["", "{}", "[]", "[1]", "[1, 320]", "[1, -1]", "[1, 2.5]", '[1, "2"]', "[1, [2]]"]
)
def test_eval_names_a_bad_ids_file(call, model, tmp_path, content):
    (tmp_path / "ids.json").write_text(content)
    assert b"ids.json" in call("eval", "-m", model, "--ids", tmp_path / "ids.json", status=1).stderr


def test_commands_that_need_no_tokenizer(call, model, tmp_path):
    for name in ["config.json", "model.safetensors"]:
        (tmp_path / name).write_bytes((model / name).read_bytes())
    (tmp_path / "ids.json").write_text("[1, 2, 3]")
    assert b"perplexity" in call("eval", "-m", tmp_path, "--ids", tmp_path / "ids.json").stdout
    assert b"decode tok/s" in call("bench", "-m", tmp_path, "-p", 8, "-n", 2).stdout
    listing = call("inspect", "-m", tmp_path, "--ctx", 77).stdout.decode()
    assert re.search(r"F32 +\[320, 320\] +400.0 KiB +lm_head.weight", listing)
    assert re.search(r"Memory plan on .*\n +context +77\n", listing)
    assert call("pull", tmp_path).stdout.decode() == f"{tmp_path}\n"
    assert b"tokenizer" in call("run", "-m", tmp_path, "-p", "a", status=1).stderr


def test_bench_profiles_each_stage(call, device, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN4_EXP))
    command = ["bench", "--random", tmp_path / "config.json", "--device", device, "--profile"]
    result = call(*command, "-p", 20, "-n", 2, "-d", "0,130", "--ctx", 200, "--json")
    assert b"decode step of 1 row at depth 130" in result.stderr
    shallow, deep = json.loads(result.stdout)
    for report in shallow, deep:
        for phase, rows in ("prefill", 20), ("decode", 1):
            profile = report[f"{phase}_profile"]
            assert profile["rows"] == rows
            losses = [stage["ms"] - stage["floor_ms"] for stage in profile["stages"]]
            assert losses == pytest.approx(sorted(losses, reverse=True))
            assert all(stage["ms"] > 0 and stage["floor_ms"] > 0 for stage in profile["stages"])

    def by_stage(report, phase, key):
        return {stage["name"]: stage[key] for stage in report[f"{phase}_profile"]["stages"]}

    near, far = by_stage(shallow, "decode", "bytes"), by_stage(deep, "decode", "bytes")
    assert {"experts", "router", "delta rule", "residual streams", "head"} <= set(near)
    assert "other" not in near
    assert far["attention"] > near["attention"]
    assert far["experts"] == near["experts"]
    one, twenty = by_stage(deep, "decode", "flops"), by_stage(deep, "prefill", "flops")
    assert twenty["experts"] == 20 * one["experts"]
    assert twenty["head"] == one["head"]


def test_bench_times_a_file_whose_routing_is_uneven(call, godwit, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(reference(godwit, "512-experts").folder, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    next(tensor for name, tensor in tensors.items() if name.endswith("mlp.gate.weight")).zero_()
    save_file(tensors, folder / "model.safetensors")
    (result,) = json.loads(
        call("bench", "-m", folder, "-p", 8, "-n", 2, "--ctx", 64, "--json").stdout
    )
    assert result["experts_touched"] == {"4": 10, "32": 10}
    assert result["decode_tok_s"] > 0


def test_bench_checks_and_times_a_random_model(call, device, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN4_EXP))
    command = ["bench", "--random", tmp_path / "config.json", "--device", device, "--json"]
    result = call(*command, "-p", 70, "-n", 3, "-d", "130,0", "--batch", 2, "--ctx", 200, "--check")
    assert re.findall(rb"^decode +(\d+)", result.stderr, re.MULTILINE) == [b"1", b"4", b"32"]
    shallow, deep = json.loads(result.stdout)
    assert (shallow["depth"], deep["depth"]) == (0, 130)
    assert deep["bytes_per_token"] > shallow["bytes_per_token"]
    assert 0 < deep["check_error"] < 0.02
    assert 0 < deep["attention_error"] < 0.02
    assert re.findall(rb"references, \w+ at (\d+)", result.stderr) == [b"69", b"0", b"199", b"130"]
    assert set(deep["experts_touched"]) == {"4", "32"}
    assert deep["device"]
    assert all(deep[key] > 0 for key in ["prefill_tok_s", "decode_tok_s", "peak_bytes", "load_s"])

    (wide,) = json.loads(call(*command, "-p", 0, "-n", 2, "--mix", "bf16").stdout)
    assert wide["prefill_tok_s"] is None
    assert wide["bytes_per_token"] > shallow["bytes_per_token"]
