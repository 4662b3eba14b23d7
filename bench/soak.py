"""Keeps many clients on a server whose cache is too small for them, and checks every reply.

Each conversation is first answered alone, by a server of its own. Clients then replay the turns on
all three APIs, streamed and whole, leave at random moments and send malformed requests. The run
fails on a wrong reply, a server error, a sanitizer's report, a crash, or memory that keeps growing.

Options that are not listed here go to `godwit serve`. Needs only the standard library.
"""

import argparse
import collections
import contextlib
import json
import random
import re
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from server_process import ServerProcess, events

TURNS = 3
# The cache holds one context, for eight slots.
SMALL = ["--parallel", 8, "--ctx", 1024, "--cache-tokens", 1024, "--cache-ram", "24M"]
SMALL += ["--cache-dir-size", "48M"]


@dataclass
class Api:
    path: str
    messages_field: str
    limit_field: str
    whole: Callable[[Any], str]
    delta: Callable[[Any], str]


APIS = [
    Api(
        "/v1/chat/completions",
        "messages",
        "max_tokens",
        lambda reply: reply["choices"][0]["message"]["content"],
        lambda event: event["choices"][0]["delta"].get("content", ""),
    ),
    Api(
        "/v1/responses",
        "input",
        "max_output_tokens",
        lambda reply: "".join(item["content"][0]["text"] for item in reply["output"]),
        lambda event: event["delta"] if event["type"] == "response.output_text.delta" else "",
    ),
    Api(
        "/v1/messages",
        "messages",
        "max_tokens",
        lambda reply: "".join(block["text"] for block in reply["content"]),
        lambda event: event.get("delta", {}).get("text", ""),
    ),
]


@dataclass
class Case:
    messages: list[dict[str, str]]
    limit: int
    sampling: dict[str, float]
    expected: str = ""

    def body(self, api: Api, stream: bool) -> bytes:
        fields = {api.messages_field: self.messages, api.limit_field: self.limit, "stream": stream}
        return json.dumps(fields | self.sampling).encode()


def ask(server: ServerProcess, case: Case, api: Api, stream: bool) -> str:
    with server.send(api.path, case.body(api, stream)).getresponse() as response:
        if stream:
            return "".join(api.delta(event) for event in events(response))
        if response.status != 200:
            raise RuntimeError(f"{response.status}: {response.read().decode()}")
        return api.whole(json.load(response))


def make_cases(start: Callable[[], ServerProcess], conversations: int, limit: int) -> list[Case]:
    """Some conversations share their start, and each has a code of its own."""
    chance = random.Random(0)
    filler = Path(collections.__file__).read_text()
    cases = []
    for number in range(conversations):
        at = chance.randrange(4) * 5000
        opening = f"{filler[at : at + chance.randrange(700)]}\nThe code is {1000 + 37 * number}."
        questions = [f"Count to {chance.randrange(5, 60)}", "What is the code?"]
        sampling = {"temperature": 1, "seed": number} if number % 2 else {"temperature": 0}
        messages: list[dict[str, str]] = []
        with start() as server:
            for question in [opening, *chance.sample(questions, TURNS - 1)]:
                case = Case(
                    [*messages, {"role": "user", "content": question}], limit, dict(sampling)
                )
                if len(messages) == 2 * (TURNS - 1):
                    case.sampling["ignore_eos"] = True  # long replies outgrow the cache, and pause
                case.expected = ask(server, case, APIS[0], stream=False)
                cases.append(case)
                messages = [*case.messages, {"role": "assistant", "content": case.expected}]
    return cases


class Client:
    def __init__(self, server: ServerProcess, cases: list[Case], seed: int) -> None:
        self.server, self.cases, self.chance = server, cases, random.Random(seed)

    def run(self, over: threading.Event) -> collections.Counter[str]:
        done = collections.Counter[str]()
        acts = [self.check, self.leave, self.garble_body, self.garble_http]
        try:
            while not over.is_set():
                act = self.chance.choices(acts, weights=[6, 2, 1, 1])[0]
                act(self.chance.choice(self.cases), self.chance.choice(APIS))
                done[act.__name__] += 1
        finally:
            over.set()
        return done

    def check(self, case: Case, api: Api) -> None:
        found = ask(self.server, case, api, stream=self.chance.random() < 0.5)
        if found != case.expected:
            raise RuntimeError(f"{api.path} gave {found!r} for {case}")

    def leave(self, case: Case, api: Api) -> None:
        stream = self.chance.random() < 0.7
        with contextlib.closing(self.server.send(api.path, case.body(api, stream))) as connection:
            if stream and self.chance.random() < 0.7:
                with connection.getresponse() as response:
                    response.read(self.chance.randrange(2500))
            else:
                time.sleep(self.chance.expovariate(1))

    def garbled(self, data: bytes) -> bytes:
        at = self.chance.choice([self.chance.randrange(len(data)), self.chance.randrange(40)])
        junk = self.chance.choice([b'"', b"[" * 500, b"\xff", b"\r\n", b"null,", b"\\ud800", b"\0"])
        return data[:at] + junk + data[at + self.chance.randrange(20) :]

    def garble_body(self, case: Case, api: Api) -> None:
        status, reply = self.server.fetch(api.path, self.garbled(case.body(api, stream=False)))
        if status not in (200, 400):
            raise RuntimeError(f"a malformed request got {status}: {reply}")

    def garble_http(self, case: Case, api: Api) -> None:
        body = case.body(api, stream=True)
        head = f"POST {api.path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        request = self.garbled(head) + body
        with socket.create_connection(("127.0.0.1", self.server.port)) as connection:
            connection.sendall(request[: self.chance.randrange(2 * len(request))])
            time.sleep(self.chance.random() / 10)


def resident_mib(server: ServerProcess) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    found = re.search(r"VmRSS:\s*(\d+)", status)
    return int(found[1]) / 1024 if found else 0


def soak(server: ServerProcess, cases: list[Case], clients: int, seconds: float) -> list[str]:
    """Returns what went wrong."""
    over = threading.Event()
    memory: list[float] = []
    with ThreadPoolExecutor(clients) as pool:
        runs = [pool.submit(Client(server, cases, seed).run, over) for seed in range(clients)]
        while len(memory) < 40 and not over.wait(seconds / 40):
            memory.append(resident_mib(server))
        over.set()
    faults = [repr(run.exception()) for run in runs if run.exception()]
    if faults:
        return faults
    print("clients:", dict(sum((run.result() for run in runs), collections.Counter[str]())))
    print("server:", {name: value for name, value in server.metrics().items() if "{" not in name})

    quarters = [statistics.median(memory[i : i + 10]) for i in range(0, 40, 10)]
    print("resident MiB in each quarter:", ", ".join(f"{size:.1f}" for size in quarters))
    if quarters[3] > 1.05 * quarters[1] + 8:
        faults.append("memory kept growing")
    if server.metrics()["requests_failed_total"] > 0:
        faults.append("a request failed")
    if (status := server.stop()) != 0:
        faults.append(f"the server's exit status was {status}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", help="a small chat model")
    parser.add_argument("--godwit", default=Path(__file__).parents[1] / "build/godwit")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--conversations", type=int, default=16)
    parser.add_argument("--reply", type=int, default=300, help="the most tokens in one")
    options, passed_on = parser.parse_known_args()

    # The fast paths may round differently where a reply is later read as a prompt.
    serve = ["-m", options.model, "--no-think", "--precision", "f32", *passed_on]
    alone = ["--parallel", 1, "--ctx", 1024, "--draft", 0]
    cases = make_cases(
        lambda: ServerProcess(options.godwit, *serve, *alone), options.conversations, options.reply
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(options.godwit, *serve, *SMALL, "--cache-dir", folder) as server,
    ):
        faults = soak(server, cases, options.clients, 60 * options.minutes)
        log = server.log()
    if "Sanitizer" in log:
        faults.append(log[log.index("Sanitizer") :][:20_000])
    if faults:
        sys.exit("\n".join([log[-3000:], *faults]))
    print("passed")


if __name__ == "__main__":
    main()
