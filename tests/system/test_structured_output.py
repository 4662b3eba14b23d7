"""The official clients' parsing helpers against the server. The models know none of these tasks,
so whatever is valid is the masks' doing."""

import datetime
import json
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel, Field
from served import connect, user
from server_process import ServerProcess

QUESTION = [user("What's the weather in Paris for 3 days?")]


class Day(BaseModel):
    date: datetime.date
    sky: Literal["clear", "rain ☔"]
    degrees: int = Field(ge=-40, le=50)


class Forecast(BaseModel):
    city: str = Field(min_length=1, max_length=12)
    station: str | None = Field(pattern="^[A-Z]{4}$")
    days: list[Day] = Field(min_length=1, max_length=2)


class Verdict(BaseModel):
    wet: bool
    unit: Literal["C", "F"]


@pytest.fixture(scope="module")
def start(godwit, tiny, device):
    common = ["-m", tiny, "--device", device, "--threads", 1]
    return lambda *options: ServerProcess(godwit, *common, "--precision", "f32", *options)


@pytest.fixture(scope="module")
def server(start):
    with start("--draft", 3) as server:
        yield server


@pytest.fixture(scope="module")
def gpt(server):
    return connect(openai, server)


def test_replies_parse_and_drafts_change_nothing(start, gpt):
    def replies(client):
        for seed, effort in enumerate(["none", "high"]):
            common = {"model": "any", "messages": QUESTION, "seed": seed, "temperature": 1.5}
            common |= {"reasoning_effort": effort, "max_completion_tokens": 1500}
            completions = client.chat.completions
            message = completions.parse(**common, response_format=Forecast).choices[0].message
            assert bool(getattr(message, "reasoning_content", None)) == (effort == "high")
            yield message.parsed

            tools = [openai.pydantic_function_tool(Forecast)]
            forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
            with completions.stream(**common, **forced) as stream:
                (call,) = stream.get_final_completion().choices[0].message.tool_calls
            yield call.function.parsed_arguments

    with start("--draft", 0) as plain:
        expected = list(replies(connect(openai, plain)))
    assert all(isinstance(reply, Forecast) for reply in expected)
    assert list(replies(gpt)) == expected


def test_responses_and_messages_parse(server, gpt):
    response = gpt.responses.parse(model="any", input=QUESTION, text_format=Forecast, temperature=0)
    assert isinstance(response.output_parsed, Forecast)
    message = connect(anthropic, server).messages.parse(
        model="any", messages=QUESTION, max_tokens=500, output_format=Verdict
    )
    assert isinstance(message.parsed_output, Verdict)


def test_the_token_limit_is_reported(gpt):
    with pytest.raises(openai.LengthFinishReasonError):
        gpt.chat.completions.parse(
            model="any", messages=QUESTION, response_format=Forecast, max_completion_tokens=9
        )


def test_an_unsupported_keyword_is_named(gpt):
    class Tagged(BaseModel):
        tags: set[str]

    with pytest.raises(openai.BadRequestError, match="#/properties/tags/uniqueItems"):
        gpt.chat.completions.parse(model="any", messages=QUESTION, response_format=Tagged)


def test_a_released_model_with_the_json_syntax(godwit, hub_model, tmp_path):
    for file in hub_model.iterdir():
        (tmp_path / file.name).symlink_to(file)
    # The model knows no tools, and the server refuses them unless the template has the tag.
    template = json.loads((hub_model / "tokenizer_config.json").read_text())["chat_template"]
    (tmp_path / "chat_template.jinja").write_text("{# <tool_call> #}" + template)
    with ServerProcess(godwit, "-m", tmp_path, "--temp", 0, "--ctx", 512) as server:
        completions = connect(openai, server).chat.completions
        common = {"model": "any", "max_completion_tokens": 100}
        messages = [user("Give the capital of France as JSON, with the key capital.")]
        reply = completions.create(
            **common, messages=messages, response_format={"type": "json_object"}
        )
        assert json.loads(reply.choices[0].message.content)["capital"] == "Paris"

        choice = {"type": "function", "function": {"name": "Verdict"}}
        tools = [openai.pydantic_function_tool(Verdict)]
        reply = completions.parse(**common, messages=QUESTION, tools=tools, tool_choice=choice)
        (call,) = reply.choices[0].message.tool_calls
        assert isinstance(call.function.parsed_arguments, Verdict)
