"""Whole replies and perplexities of trained models."""

import json
import os
import re
import shutil

import checkpoints
import pytest
from conftest import run


@pytest.fixture(scope="module")
def expected(tiny):
    """What transformers gives in float32."""
    return json.loads((tiny / "expected.json").read_text())


def talk(text, *command):
    done = run(*command, stdin=text)
    return done.stdout, done.stderr


def test_greedy_replies_match_transformers(godwit, tiny, expected, device):
    command = [godwit, "run", "-m", tiny, "--device", device, "--precision", "f32", "--temp", 0]
    assert expected["cases"]
    for case in expected["cases"]:
        ids, _ = talk(case["prompt"], godwit, "tokenize", "-m", tiny)
        assert json.loads(ids) == case["prompt_ids"], case["name"]
        reply, figures = talk(case["prompt"], *command, "--raw", "-n", case["max_new_tokens"])
        assert reply == case["greedy_text"].removesuffix("<|im_end|>"), case["name"]
        assert f"reply: {len(case['greedy_ids'])} tokens" in figures, case["name"]


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-3), ("fast", 1e-2)])
def test_perplexity_matches_transformers(godwit, tiny, expected, device, precision, tolerance):
    command = [godwit, "eval", "-m", tiny, "-f", tiny / "heldout.txt", "--ctx", 1024, "--json"]
    report = json.loads(talk("", *command, "--device", device, "--precision", precision)[0])
    assert report["scored"] == 3117
    assert report["perplexity"] == pytest.approx(expected["perplexity"]["windowed"], rel=tolerance)


# Selection drops blocks from the 132nd token on. The filler is counted in characters.
@pytest.mark.parametrize(("filler", "chunk"), [(250, 1), (330, 64), (3000, 13), (11000, 512)])
def test_a_planted_code_is_recalled(godwit, tiny, device, filler, chunk):
    lines = (tiny / "heldout.txt").read_text()[:filler].rpartition("\n")[0]
    command = [godwit, "run", "-m", tiny, "--device", device, "--chunk", chunk, "--temp", 0]
    prompt = f"The code is 7306.\n{lines}\nWhat is the code?"
    assert talk(prompt, *command, "--no-think", "-f", "-")[0] == "The code is 7306.\n"


def test_a_chat_builds_on_its_recurrent_state(godwit, tiny, device):
    command = [godwit, "run", "-m", tiny, "--device", device, "--seed", 1]
    answers, aside = talk("Count to 3\nRepeat: héllo 🎉\n", *command)
    assert answers == "1, 2, 3\nhéllo 🎉\n"
    assert aside.startswith("I will count from 1 to 3.\n")
    prompt, reply = map(int, re.search(r"prompt: (\d+) .* reply: (\d+)", aside).groups())
    assert f"({prompt + reply - 1} reused)" in aside


def test_a_code_is_recalled_from_the_cache_folder(godwit, tiny, device, tmp_path):
    lines = (tiny / "heldout.txt").read_text()[:3000].rpartition("\n")[0]
    prompt = f"The code is 7306.\n{lines}\nWhat is the code?"
    model = shutil.copytree(tiny, tmp_path / "model")
    command = [godwit, "run", "--device", device, "--temp", 0, "--no-think", "-f", "-"]

    def reused(*options):
        answer, aside = talk(prompt, *command, "--cache-dir", tmp_path / "cache", *options)
        assert answer == "The code is 7306.\n"
        total, count = re.search(r"prompt: (\d+) tokens(?: \((\d+) reused)?", aside).groups("0")
        return int(count) > int(total) - 80, aside

    assert not reused("-m", model)[0]
    assert reused("-m", model.rename(tmp_path / "moved"), "--threads", 1, "-n", 20)[0]
    model = tmp_path / "moved"
    for state in tmp_path.rglob("*.state"):
        os.truncate(state, 1000)
    assert "removed from the prefix cache: it is cut short" in reused("-m", model)[1]
    assert reused("-m", model)[0]
    assert not reused("-m", model, "--quantize", "q8_0")[0]
    next(model.glob("*.safetensors")).touch()
    assert not reused("-m", model)[0]


def chat_with_transformers(folder, turns, limit):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    messages = []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=limit)[0]
        reply = tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
    return [message["content"] for message in messages[1::2]]


def test_a_real_model_chats_as_in_transformers(godwit, hub_model, device):
    turns, limit = ["What is the capital of France?", "And of Italy?"], 12

    def record(out):
        (out / "replies").write_text("\n".join(chat_with_transformers(hub_model, turns, limit)))

    cache = checkpoints.cache_folder(godwit) / "real-chat"
    replies = checkpoints.cached(cache, (hub_model.name, turns, limit), record) / "replies"
    command = [godwit, "run", "-m", hub_model, "--device", device, "--temp", 0, "-n", limit]
    exact, figures = talk("\n".join(turns), *command, "--precision", "f32")
    assert exact == replies.read_text() + "\n"
    assert "reused" in figures
    assert re.search(r"Paris.*\n.*Rome", talk("\n".join(turns), *command)[0])
