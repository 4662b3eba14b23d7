"""Run clang-tidy on source files, skipping those that passed before with the same inputs.

A result is keyed by the tool's version and settings, the compiler's flags, and the contents of the
file and of every header that it includes.
"""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "godwit" / "tidy"


@dataclass(frozen=True)
class Unit:
    """One compilation. A file that is built once per instruction set has several."""

    source: Path
    folder: Path
    compiler: str
    flags: tuple[str, ...]

    def output_of(self, *command: str | Path) -> str:
        return subprocess.check_output(command, cwd=self.folder, text=True)

    def inputs(self) -> list[Path]:
        rule = self.output_of(self.compiler, *self.flags, "-M", self.source)
        return [self.folder / name for name in shlex.split(rule.replace("\\\n", " "))[1:]]


def read_units(build: Path) -> list[Unit]:
    units = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiler, *words = shlex.split(entry["command"])
        flags = tuple(words[: words.index("-o")])  # CMake ends with: -o OBJECT -c SOURCE
        units.append(Unit(Path(entry["file"]).resolve(), Path(entry["directory"]), compiler, flags))
    return units


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def check(clang_tidy: Path, version: str, unit: Unit) -> str:
    """Return "cached", "passed" or "failed", having printed any findings."""
    settings = unit.output_of(clang_tidy, "--dump-config", unit.source, "--")
    key = " ".join([version, settings, str(unit.source), *unit.flags, *map(digest, unit.inputs())])
    marker = PASSED / hashlib.sha256(key.replace(str(ROOT), "").encode()).hexdigest()
    if marker.exists():
        return "cached"

    command = [str(clang_tidy), "--quiet", str(unit.source), "--", *unit.flags]
    result = subprocess.run(command, cwd=unit.folder, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
        return "failed"
    marker.touch()
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--build", type=Path, required=True, help="a configured build folder")
    parser.add_argument("--clang-tidy", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()

    sources = {source.resolve() for source in args.sources}
    units = [unit for unit in read_units(args.build) if unit.source in sources]
    for source in sorted(sources - {unit.source for unit in units}):
        print(f"skipped, as it is not built for this machine: {os.path.relpath(source)}")

    clang_tidy = args.clang_tidy.absolute()
    # The rest of the output names the host's processor.
    version = subprocess.check_output([clang_tidy, "--version"], text=True).split("Host CPU")[0]
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(functools.partial(check, clang_tidy, version), units))
    print("clang-tidy:", ", ".join(f"{results.count(r)} {r}" for r in sorted(set(results))))
    return int(not results or "failed" in results)


if __name__ == "__main__":
    sys.exit(main())
