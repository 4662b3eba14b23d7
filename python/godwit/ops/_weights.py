"""Matrices packed for the kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Literal, TypeAlias

from godwit import _arrays, _native
from godwit._arrays import AnyArray, Array
from godwit.ops._call import Call

WeightType: TypeAlias = Literal[
    "f32", "f16", "bf16", "q8_0", "q4_0", "q4_k", "q5_k", "q6_k", "iq4_nl",
    "q4_1", "q5_0", "q5_1", "q2_0", "q2_k", "q3_k", "iq4_xs", "iq1_s", "iq1_m",
    "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "mxfp4", "f8_e4m3", "fp8", "nvfp4",
]  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A matrix of `rows` outputs by `cols` inputs, from pack_weight.

    The bytes suit only this release and one kind of device: "cpu", "cuda" or "reference".
    """

    type: WeightType
    rows: int
    cols: int
    packed: AnyArray = dataclasses.field(repr=False)
    packed_for: str


def pack_weight(stored: Array, type: WeightType | None = None) -> Weight:
    """Rearrange a matrix, without loss, for the device that it is on.

    `stored` is [rows, cols] of f32, f16 or bf16. Given `type`, it may be u8 [rows, bytes of a row],
    as in a GGUF file. `cols` is a multiple of 8 and of the type's block.
    """
    Call("pack_weight").shape("stored", stored, 2)
    type, rows, cols, size, packed_for = _native.plan_packing(stored=stored, type=type)
    packed = _arrays.empty(stored, (size,), "uint8")
    _native.pack_weight(stored=stored, type=type, packed=packed)
    return Weight(type, rows, cols, packed, packed_for)


class ExpertWeights:
    """One matrix of each expert, all of one type and shape. Make it outside a graph capture."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        call = Call("ExpertWeights")
        self._weights = tuple(weights)
        if not self._weights:
            raise call.unexpected("weights", "at least one", "none")
        self._first = self._weights[0]
        for index, weight in enumerate(self._weights):
            name = f"weights[{index}]"
            found = _describe(call.instance(name, weight, Weight))
            if found != _describe(self._first):
                raise call.unexpected(name, _describe(self._first), found)
        self._addresses = _arrays.address_table([weight.packed for weight in self._weights])

    def __len__(self) -> int:
        return len(self._weights)

    def __reduce__(self) -> tuple[type[ExpertWeights], tuple[tuple[Weight, ...]]]:
        return ExpertWeights, (self._weights,)  # a copy's matrices lie at other addresses


def _describe(weight: Weight) -> str:
    shape = f"{weight.type} [{weight.rows}, {weight.cols}]"
    return f"{shape} on {weight.packed.device}, packed for {weight.packed_for}"
