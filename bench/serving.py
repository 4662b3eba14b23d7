"""Times `godwit serve --random CONFIG` through HTTP, with prompts of random token ids.

  decode  the rate of one stream, beside that of `godwit bench`
  turn    the first token of a short turn on a cached history
  disk    the same after a restart, with the cache's files out of the page cache (loads again)
  share   a running stream, while another request reads a prompt as long as the history

Options that are not listed here go to `godwit serve`. Needs only the standard library.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from server_process import ServerProcess, events

ROWS = ["decode", "turn", "disk", "share"]
TURN_REPLY = 16


@dataclass
class Reply:
    sent: float = 0
    ids: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    cached: int = 0

    def first_token(self) -> float:
        return self.times[0] - self.sent


def rate(times: list[float]) -> float:
    return (len(times) - 1) / (times[-1] - times[0])


def report(row: str, text: str) -> None:
    print(f"{row:7}{text}", flush=True)


def evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_cold(files: list[Path]) -> float:
    """The seconds that it takes to read them from the disk, one after another."""
    evict(files)
    block = bytearray(8 << 20)
    start = time.perf_counter()
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass
    return time.perf_counter() - start


class Benchmark:
    def __init__(self, options: argparse.Namespace, start: Callable[[], ServerProcess]) -> None:
        self.options = options
        config = json.loads(options.config.read_text())
        self.vocabulary = range(config.get("text_config", config)["vocab_size"])
        self.random = random.Random(0)
        self.history: list[int] = []
        self.cold_prefill = 0.0
        self.start = start
        self.launch()

    def launch(self) -> None:
        start = time.perf_counter()
        self.server = self.start()
        report("load", f"{time.perf_counter() - start:.1f} s: {self.server.log().strip()}")
        self.complete(self.tokens(self.options.turn), 8)  # a GPU records a step on its second run

    def tokens(self, count: int) -> list[int]:
        return self.random.choices(self.vocabulary, k=count)

    def complete(
        self, prompt: list[int], count: int, on_token: Callable[[Reply], bool] = lambda _: True
    ) -> Reply:
        request = {"prompt": prompt, "max_tokens": count, "stream": True}
        body = json.dumps(request | {"stream_options": {"include_usage": True}}).encode()
        reply = Reply(sent=time.perf_counter())
        with self.server.send("/v1/completions", body).getresponse() as response:
            for event in events(response):
                if "error" in event:
                    raise RuntimeError(event["error"]["message"])
                if event["usage"]:
                    reply.cached = event["usage"]["prompt_tokens_details"]["cached_tokens"]
                    continue
                for token in event["choices"][0]["text"].split():
                    reply.ids.append(int(token))
                    reply.times.append(time.perf_counter())
                if not on_token(reply):
                    break
        return reply

    def read_history(self) -> None:
        if self.history:
            return
        self.history = self.tokens(self.options.history)
        reply = self.complete(self.history, TURN_REPLY)
        self.history += reply.ids
        self.cold_prefill = reply.first_token()
        report("cold", f"{self.options.history} tokens in {self.cold_prefill:.2f} s")

    def take_turn(self) -> Reply:
        self.history += self.tokens(self.options.turn)
        reply = self.complete(self.history, TURN_REPLY)
        self.history += reply.ids
        return reply

    def decode(self) -> None:
        depth, bench = self.options.depth, self.options.bench_rate
        measured = rate(self.complete(self.tokens(depth), self.options.decode).times)
        share = f", {measured / bench:.1%} of bench (target 97%)" if bench else ""
        report("decode", f"{measured:.1f} tokens/s at depth {depth}{share}")

    def turn(self) -> None:
        self.read_history()
        turns = [self.take_turn() for _ in range(3)]
        median = statistics.median(turn.first_token() for turn in turns)
        each = ", ".join(f"{turn.first_token():.3f} s with {turn.cached} cached" for turn in turns)
        report("turn", f"first token in {median:.3f} s (target 0.3); the median of {each}")

    def disk(self) -> None:
        self.read_history()
        if self.server.stop() != 0:
            raise RuntimeError(self.server.log())
        files = [path for path in self.options.cache.rglob("*") if path.is_file()]
        size, seconds = sum(path.stat().st_size for path in files), read_cold(files)
        report(
            "disk", f"the folder holds {size / 1e6:.0f} MB, read at {size / seconds / 1e6:.0f} MB/s"
        )
        self.launch()
        evict([path for path in files if path.exists()])
        turn = self.take_turn()
        report(
            "disk",
            f"first token in {turn.first_token():.3f} s with {turn.cached} cached "
            f"(target {0.5 + seconds / 0.7:.3f}, were the entry the whole folder)",
        )

    def share(self) -> None:
        self.read_history()
        prompt = self.tokens(self.options.history)
        others: list[Reply] = []
        other = threading.Thread(target=lambda: others.append(self.complete(prompt, 1)))
        lead = self.options.decode // 2

        def on_token(stream: Reply) -> bool:
            if len(stream.ids) == lead:
                other.start()
            return len(stream.ids) < lead or other.is_alive()

        times = self.complete(self.tokens(self.options.turn), len(prompt), on_token).times
        other.join()
        begin, end = others[0].sent, others[0].times[0]
        during = [begin, *(moment for moment in times if begin < moment < end), end]
        pause = max(later - earlier for earlier, later in itertools.pairwise(during))
        alone, shared = rate(times[:lead]), (len(during) - 2) / (end - begin)
        report(
            "share",
            f"longest pause {pause:.3f} s (target 0.5); the stream keeps {shared / alone:.0%} of "
            f"{alone:.1f} tokens/s (target 25%); the prefill takes {end - begin:.2f} s, "
            f"{self.cold_prefill / (end - begin):.0%} of its rate (target 50%)",
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("config", type=Path, help="a model's config.json")
    parser.add_argument("--godwit", default=Path(__file__).parents[1] / "build/godwit")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--history", type=int, default=100_000, help="tokens [100000]")
    parser.add_argument("--turn", type=int, default=200, help="tokens [200]")
    parser.add_argument("--depth", type=int, default=2048, help="of the decode row [2048]")
    parser.add_argument("--decode", type=int, default=128, help="tokens to time [128]")
    parser.add_argument("--bench-rate", type=float, help="what `godwit bench` decodes at --depth")
    parser.add_argument("--disk", type=Path, default=".", help="where to put the cache [here]")
    options, passed_on = parser.parse_known_args()

    context = max(options.history + 4 * options.turn, options.depth + options.decode) + 256
    serve = ["--random", options.config, "--ctx", context, "--parallel", 2]
    serve += ["--cache-tokens", 2 * context + options.depth + 8192]  # so that no row evicts
    # bench does not draft either.
    serve += [] if "--draft" in passed_on else ["--draft", 0]
    with ExitStack() as stack:
        if "disk" in options.rows:
            options.cache = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.disk)))
            serve += ["--cache-dir", options.cache]
        benchmark = Benchmark(
            options, lambda: stack.enter_context(ServerProcess(options.godwit, *serve, *passed_on))
        )
        try:
            for row in filter(options.rows.__contains__, ROWS):
                getattr(benchmark, row)()
        finally:
            print(benchmark.server.log(), end="", flush=True)


if __name__ == "__main__":
    main()
