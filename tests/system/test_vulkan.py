"""Whole models on the best Vulkan device, which may be a software one, under validation."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import pytest
from checkpoints import assert_close, assert_exact, godwit_logits, reference
from conftest import listed_devices, need_vulkan, run
from server_process import ServerProcess


@pytest.fixture
def vulkan(monkeypatch, tmp_path):
    """The options that choose it. The test fails if the validation layer logs anything."""
    need_vulkan()
    log, settings = tmp_path / "validation.log", tmp_path / "vk_layer_settings.txt"
    settings.write_text(
        "khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG\n"
        "khronos_validation.report_flags = error,warn\n"
        f"khronos_validation.log_filename = {log}\n"
    )
    monkeypatch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
    monkeypatch.setenv("VK_LAYER_SETTINGS_PATH", str(settings))
    yield ["--device", "vulkan"]
    if not log.exists():
        pytest.skip("it ran, but there is no validation layer")
    assert log.read_text() == ""


def test_devices_lists_each_kind_and_marks_one():
    listing = listed_devices()
    assert {re.match(r"[a-z]+", line)[0] for line in listing} == {"cuda", "vulkan", "cpu"}
    (chosen,) = [line for line in listing if line.endswith(" [auto]")]
    assert "llvmpipe" not in chosen
    assert "none: " not in chosen


def test_without_a_driver_the_error_says_so_and_the_cpu_still_runs(godwit):
    nowhere = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], "/no/such/driver.json")
    env = os.environ | nowhere | {"CUDA_VISIBLE_DEVICES": ""}
    model = reference(godwit, "llama").folder
    refused = run(godwit, "inspect", "-m", model, "--device", "vulkan", status=1, env=env)
    assert re.fullmatch(r".*cannot use Vulkan: (there is no Vulkan|this build).*\n", refused.stderr)
    assert "CPU (" in run(godwit, "inspect", "-m", model, env=env).stdout


def test_a_device_is_chosen_by_its_number(godwit, vulkan):
    inspect = [godwit, "inspect", "-m", reference(godwit, "llama").folder, "--device"]
    assert "(Vulkan)" in run(*inspect, "Vulkan:0").stdout
    assert "there is no Vulkan device 200" in run(*inspect, "vulkan:200", status=1).stderr
    for spelling in ["vulkan:", "vulkan:-1", "cpu:0", "metal"]:
        assert "--device" in run(*inspect, spelling, status=2).stderr


@pytest.mark.parametrize("chunk", [1, 512])
@pytest.mark.parametrize("name", checkpoints.ARCHITECTURES)
def test_float32_logits_equal_transformers(godwit, vulkan, tmp_path, name, chunk):
    model = reference(godwit, name)
    # A step is slow in software, and only sparse attention changes its ways with depth.
    count = 40 if chunk == 1 and name != "qwen4_exp" else len(model.ids)
    options = [*vulkan, "--precision", "f32", "--chunk", chunk]
    logits = godwit_logits(godwit, model.folder, model.ids[:count], tmp_path, *options)
    assert_exact(logits, model.logits[:count])


def test_fast_logits_are_close_to_transformers(godwit, vulkan, tmp_path):
    model = reference(godwit, "qwen4_exp")
    assert_close(godwit_logits(godwit, model.folder, model.ids, tmp_path, *vulkan), model.logits)


def test_a_trained_model_writes_the_same_with_drafts(godwit, tiny, vulkan):
    prompt = json.loads((tiny / "expected.json").read_text())["cases"][0]["prompt"]
    command = [godwit, "run", "-m", tiny, "--raw", "-p", prompt, "-n", 24, "--temp", 0]
    on_cpu = run(*command, "--device", "cpu", "--draft", 0)
    drafted = run(*command, *vulkan, "--draft", 3)
    assert drafted.stdout == on_cpu.stdout != ""
    assert float(re.search(r"([\d.]+) a step", drafted.stderr)[1]) > 1.3


def test_the_server_batches_and_restores_a_prefix_from_disk(godwit, tiny, vulkan, tmp_path):
    options = ["-m", tiny, *vulkan, "--precision", "f32", "--cache-dir", tmp_path / "cache"]
    text = (tiny / "heldout.txt").read_text()
    prompts = [text[:300], text[300:330]]

    def complete(server, prompt):
        body = {"prompt": prompt, "max_tokens": 6, "temperature": 0}
        status, reply = server.fetch("/v1/completions", body)
        assert status == 200, reply
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with ServerProcess(godwit, *options) as server, ThreadPoolExecutor() as pool:
        together = list(pool.map(lambda prompt: complete(server, prompt)[0], prompts))
        assert server.stop() == 0
    with ServerProcess(godwit, *options) as server:
        replies, cached = zip(*(complete(server, prompt) for prompt in prompts), strict=True)
    assert list(replies) == together
    assert all(replies)
    assert cached[0] >= 64
