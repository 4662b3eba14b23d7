"""`godwit serve` on trained models: tool loops, the prefix cache, and replies that never change."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from served import WEATHER, WRITE, AnthropicAgent, ChatAgent, ResponsesAgent, connect, user
from server_process import ServerProcess

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")

AGENTS = {ChatAgent: openai, ResponsesAgent: openai, AnthropicAgent: anthropic}
TOOLS = [{"type": "function", "function": WEATHER}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "unit": {"enum": ["C", "F"]}},
    "required": ["ok", "unit"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def start(godwit, tiny, device):
    common = ["-m", tiny, "--device", device, "--threads", 1, "--temp", 0]
    return lambda *options: ServerProcess(godwit, *common, *options)


@pytest.fixture(scope="module")
def server(start):
    with start() as server:
        yield server
        assert server.stop() == 0


@pytest.fixture(scope="module")
def filler(tiny):
    return (tiny / "heldout.txt").read_text()


def chat(server, *messages, **fields):
    """The message, and how many tokens of the prompt were read."""
    body = {"messages": messages, "reasoning_effort": "none", "max_tokens": 200} | fields
    status, reply = server.fetch("/v1/chat/completions", body)
    assert status == 200, reply
    usage = reply["usage"]
    read = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"], read


def recall(code, filler):
    return user(f"The code is {code}.\n{filler}\nWhat is the code?")


def test_a_tool_that_is_withheld_is_not_called(server):
    question = user("What's the weather in Paris for 3 days?")
    write = {"type": "function", "function": WRITE}

    def reply(choice):
        return chat(server, question, tools=[*TOOLS, write], tool_choice=choice, max_tokens=60)[0]

    def allowing(tool):
        return {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool]}}

    assert reply(allowing(TOOLS[0]))["tool_calls"][0]["function"]["name"] == "get_weather"
    for choice in [allowing(write), "none"]:
        assert not re.search('("name": "|<function=)get_weather', json.dumps(reply(choice)))


def test_a_cut_call_gives_no_part_of_a_value_for_the_whole(server):
    claude = connect(anthropic, server)
    tool = {"name": "get_weather", "input_schema": WEATHER["parameters"]}
    request = {"messages": [user("What's the weather in Paris for 25 days?")], "tools": [tool]}
    seen = []
    for limit in range(8, 30):
        with claude.messages.stream(model="any", max_tokens=limit, **request) as stream:
            seen += [b.input for b in stream.get_final_message().content if b.type == "tool_use"]
    whole = {"city": "Paris", "days": 25}
    assert seen[0] != whole == seen[-1]
    assert all(part.items() <= whole.items() for part in seen)


def test_a_continued_answer_may_end_at_once_under_a_grammar(server):
    messages = [user("Count to 6"), {"role": "assistant", "content": "1, 2, 3, 4, 5, 6"}]
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "continue_final_message": True}
    assert not chat(server, *messages, **fields)[0]["content"]


def test_a_reply_that_was_cut_anywhere_can_be_continued(server):
    def reply(*messages, **fields):
        question = user("Count to 9")
        message = chat(server, question, *messages, reasoning_effort="high", **fields)[0]
        return {key: message.get(key) or "" for key in ("reasoning_content", "content")}

    whole = reply()
    begun = [reply(max_tokens=limit) for limit in (2, 20)]
    assert [bool(start["content"]) for start in begun] == [False, True]
    for start in begun:
        rest = reply(start | {"role": "assistant"}, continue_final_message=True)
        assert {key: start[key] + rest[key] for key in whole} == whole


def test_a_thinking_budget_leaves_ignore_eos_alone(server):
    body = {"messages": [user("Count to 3")], "ignore_eos": True, "max_tokens": 50}
    reply = server.fetch("/v1/chat/completions", body | {"thinking_budget": 100})[1]
    assert reply["usage"]["completion_tokens"] == 50


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("kind", AGENTS)
def test_tool_loops(server, kind, stream):
    agent = kind(connect(AGENTS[kind], server), stream, [WEATHER, WRITE])
    done, called, _ = agent.ENDINGS
    turn = agent.say("What's the weather in Paris for 3 days?")
    assert (turn.reasoning, turn.ending) == ("I need the forecast for Paris.", called)
    assert turn.calls == [("get_weather", {"city": "Paris", "days": 3})]
    answer = agent.answer(turn, "sunny, 21 C")
    assert (answer.text, answer.ending) == ("Forecast for Paris: sunny, 21 C", done)
    assert answer.cached_tokens >= turn.prompt_tokens

    code = "def add(a, b):\n    if a is None:\n        return b\n    return a + b"
    turn = agent.say(f"Write this to src/add.py:\n{code}")
    assert turn.calls == [("write_file", {"path": "src/add.py", "content": code})]
    last = agent.answer(turn, "ok")
    assert last.text == "I wrote src/add.py."
    assert last.cached_tokens > turn.prompt_tokens  # so the call was rendered as it was written


def test_prompts_and_replies_are_those_of_transformers(server, tiny):
    cases = json.loads((tiny / "expected.json").read_text())["cases"]
    assert any("messages" in case for case in cases)
    for case in cases:
        if "messages" in case:
            request = {key: case[key] for key in ["messages", "tools", "enable_thinking"]}
            assert server.fetch("/tokenize", request)[1]["tokens"] == case["prompt_ids"]
        request = {"prompt": case["prompt_ids"], "max_tokens": case["max_new_tokens"]}
        reply = server.fetch("/v1/completions", request)[1]
        assert reply["choices"][0]["text"] == case["greedy_text"].removesuffix("<|im_end|>")
        assert reply["usage"]["completion_tokens"] == len(case["greedy_ids"])


def test_what_the_stock_template_rejects_is_served(server):
    developer = {"role": "developer", "content": "You are a helpful assistant."}
    messages = [developer, developer, user("Count to 5")]
    for effort in ["minimal", "low", "medium", "high", "xhigh", "max"]:
        message, _ = chat(server, *messages, reasoning_effort=effort)
        assert message["reasoning_content"] and message["content"] == "1, 2, 3, 4, 5"
    late = {"role": "system", "content": "Be brief."}
    again, _ = chat(server, *messages, message, late, user("Count to 3"), reasoning_effort="high")
    assert again["content"] == "1, 2, 3"
    status, reply = server.fetch("/v1/chat/completions", {"messages": [developer]})
    assert (status, reply["error"]["param"]) == (400, "messages")
    assert "tiny-flash-next" not in reply["error"]["message"]


def test_stops_apply_to_the_answer_alone(server):
    message, _ = chat(server, user("Count to 6"), reasoning_effort="high", stop="6")
    assert (message["reasoning_content"], message["content"]) == (
        "I will count from 1 to 6.",
        "1, 2, 3, 4, 5, ",
    )


def test_a_seed_repeats_a_reply(server):
    def sample(seed):
        request = {"prompt": "def ", "temperature": 1.5, "top_k": 0, "seed": seed}
        return server.fetch("/v1/completions", request)[1]["choices"][0]["text"]

    assert sample(1) == sample(1) != sample(-2)


def test_schemas_choices_and_budgets_on_every_api(server):
    gpt, claude = connect(openai, server), connect(anthropic, server)
    ask = {"model": "any", "messages": [user("Count to 5")], "max_tokens": 200}
    shape = {"type": "json_schema", "name": "answer", "schema": SCHEMA}
    answers = [
        gpt.chat.completions.create(
            **ask, response_format={"type": "json_schema", "json_schema": shape}
        )
        .choices[0]
        .message.content,
        gpt.responses.create(model="any", input="Count to 5", text={"format": shape}).output_text,
        claude.messages.create(**ask, output_config={"format": shape}).content[0].text,
    ]
    assert [list(json.loads(answer)) for answer in answers] == [["ok", "unit"]] * 3

    report = {"name": "report", "strict": True, "input_schema": SCHEMA}
    reply = claude.messages.create(
        **ask,
        tools=[{"name": "get_weather", "input_schema": WEATHER["parameters"]}, report],
        tool_choice={"type": "tool", "name": "report"},
        thinking={"type": "enabled", "budget_tokens": 3},
    )
    thought, call = reply.content
    assert "I will count from 1 to 5.".startswith(thought.thinking) and len(thought.thinking) < 15
    assert (call.name, list(call.input), reply.stop_reason) == (
        "report",
        ["ok", "unit"],
        "tool_use",
    )

    two = user("What's the weather in Oslo and New York for 10 days?")
    assert len(chat(server, two, tools=TOOLS)[0]["tool_calls"]) == 2
    assert len(chat(server, two, tools=TOOLS, parallel_tool_calls=False)[0]["tool_calls"]) == 1


def test_a_history_is_not_read_twice(server, filler):
    history = [user(f"The code is 4821.\n{filler[:5000]}\nCount to 4")]
    think = {"reasoning_effort": "high"}
    first, cold = chat(server, *history, **think)
    assert cold > 1000
    chat(server, recall(1111, filler[5000:6000]))
    terse = {"role": "assistant", "content": first["content"]}
    for reply, question, expected in [
        (first, "What is the code?", "The code is 4821."),
        (terse, "What is the code?", "The code is 4821."),
        (terse, "Count to 3", "1, 2, 3"),
    ]:
        message, read = chat(server, *history, reply, user(question), **think)
        assert message["content"] == expected
        assert read < 128


@pytest.mark.parametrize("precision", ["f32", "fast"])
def test_company_drafts_and_a_full_cache_change_no_reply(start, filler, precision):
    def complete(server, number):
        request = {
            "prompt": filler[900 * number :][:250],
            "temperature": number % 2,
            "seed": number,
        }
        request |= {"max_tokens": 220, "ignore_eos": True, "logprobs": 0}
        choice = server.fetch("/v1/completions", request)[1]["choices"][0]
        return choice["text"], choice["logprobs"]["token_logprobs"]

    with start("--precision", precision, "--parallel", 1, "--draft", 0) as server:
        alone = [complete(server, number) for number in range(3)]
    crowded = ["--parallel", 4, "--ctx", 384, "--cache-tokens", 704, "--draft", 2]
    with start("--precision", precision, *crowded) as server, ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda number: complete(server, number), [0, 1, 2, 0])
        assert list(replies) == [*alone, alone[0]]
        assert server.metrics()["pauses_total"] > 0


def test_the_cache_outlives_the_server_and_survives_damage(start, filler, tmp_path):
    question = recall(7305, filler[:2500])

    def tokens_read(how_to_stop=signal.SIGTERM):
        with start("--cache-dir", tmp_path / "cache") as server:
            message, read = chat(server, question)
            assert message["content"] == "The code is 7305."
            server.stop(how_to_stop)
            return read

    cold = tokens_read(signal.SIGKILL)
    tokens_read()
    assert tokens_read() < 128 < cold
    for path in filter(lambda path: path.is_file(), (tmp_path / "cache").rglob("*")):
        data = bytearray(path.read_bytes())
        data[len(data) // 2 :] = data[len(data) // 2 :][::-1]
        path.write_bytes(data)
    assert tokens_read() == cold


def test_a_released_model_chats(godwit, hub_model):
    with ServerProcess(godwit, "-m", hub_model, "--ctx", 256, "--parallel", 1) as server:
        for stream, (kind, package) in enumerate(AGENTS.items()):
            agent = kind(connect(package, server), stream % 2 == 0, limit=12)
            first = agent.say("What is the capital of France?")
            assert "Paris" in first.text
            second = agent.say("And what is the capital of Italy?")
            assert "Rome" in second.text and second.cached_tokens >= first.prompt_tokens
        status, reply = server.fetch(
            "/v1/chat/completions", {"messages": [user("Hi")], "tools": TOOLS}
        )
        assert (status, reply["error"]["param"]) == (400, "tools")
