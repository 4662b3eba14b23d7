"""Runs `godwit serve` on a free port of loopback, for benchmarks and tests."""

import http.client
import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


class ServerProcess:
    def __init__(self, godwit: str | Path, *options: object) -> None:
        """Returns once the server listens."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(part) for part in (godwit, "serve", "--port", 0, *options)],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={name: value for name, value in os.environ.items() if name != "GODWIT_API_KEY"},
        )
        assert self.process.stdout
        with self.process.stdout as stdout:
            found = re.match(r"listening on (http://127\.0\.0\.1:(\d+))", stdout.readline())
        if not found:
            self.process.wait()
            raise RuntimeError(f"the server did not start:\n{self.log()}")
        self.url, self.port = found[1], int(found[2])

    def __enter__(self) -> "ServerProcess":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop(signal.SIGKILL)
        self._log.close()

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Returns the exit status."""
        self.process.send_signal(how)
        return self.process.wait(300)

    def log(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def send(
        self, path: str, body: object = None, headers: Mapping[str, str] = {}, method: str = ""
    ) -> http.client.HTTPConnection:
        """Does not wait for the response. A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=1800)
        headers = {"Connection": "close", **headers}
        connection.request(method or ("GET" if data is None else "POST"), path, data, headers)
        return connection

    def fetch(
        self, path: str, body: object = None, headers: Mapping[str, str] = {}
    ) -> tuple[int, Any]:
        """The status and the JSON."""
        with self.send(path, body, headers).getresponse() as response:
            return response.status, json.load(response)

    def metrics(self) -> dict[str, float]:
        with self.send("/metrics").getresponse() as response:
            lines = response.read().decode().splitlines()
        pairs = (line.removeprefix("godwit_").split() for line in lines if line[0] != "#")
        return {name: float(value) for name, value in pairs}


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """The JSON of each server-sent event, as it arrives."""
    if response.status != 200:
        raise RuntimeError(f"{response.status}: {response.read().decode()}")
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))
