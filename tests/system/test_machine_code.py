"""What the CUDA compiler made of the kernels. These need no GPU."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d\s+)?([^;]*);", re.MULTILINE)


def disassemble(objects):
    wheels = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin"
    env = os.environ | {"PATH": f"{os.environ['PATH']}:{wheels}"}
    if not shutil.which("cuobjdump", path=env["PATH"]):
        pytest.skip("no cuobjdump")
    command = ["cuobjdump", "-sass", "-arch", "sm_90a", *objects]
    listing = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    return [(int(address, 16), text) for address, text in INSTRUCTION.findall(listing)]


def wgmma_batches(code):
    """The instructions from each fence that opens some multiplies to the wait that ends them."""
    batch = []
    for _, text in code:
        if batch or text.startswith("WARPGROUP.ARRIVE"):
            batch.append(text)
        if batch and text.startswith("WARPGROUP.DEPBAR.LE gsb0, 0x0"):
            yield batch
            batch = []


def registers(first, count):
    return set(range(int(first), int(first) + count))


def early_writes(body):
    """Instructions that write a register which an unfinished multiply reads as its A operand."""
    committed, current = [], set()
    for text in body * 2:
        if operand := re.match(r"HGMMA\S+ R\d+, R(\d+)", text):
            current |= registers(operand[1], 4)
            if "gsb0" in text:
                committed.append(current)
                current = set()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (0x\w+)", text):
            del committed[: max(0, len(committed) - int(wait[1], 16))]
        elif write := re.match(r"(\S+) (?:P\w+, )?R(\d+)", text):
            width = 4 if ".128" in write[1] else 2 if re.search(r"\.64|WIDE", write[1]) else 1
            if registers(write[2], width) & current.union(*committed):
                yield text


def test_the_scan_finds_a_copy_ahead_of_the_wait():
    copy = "MOV R152, R184"
    wait = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    multiply = "HGMMA.64x64x16.F32.BF16 R88, R152, gdesc[UR20], R88, gsb0"
    assert list(early_writes([copy, wait, multiply])) == [copy]
    assert list(early_writes([wait, copy, multiply])) == []


def test_nothing_overwrites_weights_that_wgmma_is_reading(godwit):
    objects = list((godwit.parent / "src").rglob("matmul_warpgroups.cu.o"))
    if not objects:
        pytest.skip("this build has no CUDA objects")
    batches = list(wgmma_batches(disassemble(objects)))
    assert len(batches) >= 22 * 12  # each width for each common format, and for the rare ones
    # Where ptxas serialises multiplies, each has a wait of its own.
    assert {sum("HGMMA" in text for text in body) for body in batches} == {8}
    assert [text for body in batches for text in early_writes(body)] == []
