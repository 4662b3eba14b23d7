"""A loaded model, and its replies."""

from __future__ import annotations

import atexit
import dataclasses
import json
import operator
import os
import warnings
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from godwit import _arrays, _native
from godwit._arrays import AnyArray
from godwit._native import Error
from godwit.ops._call import Call, Precision

Tokens: TypeAlias = "Sequence[int] | AnyArray"
Prompt: TypeAlias = "str | Tokens | Sequence[Mapping[str, Any]]"


class Options(TypedDict, total=False):
    """How a reply is made. What is left out or None is the model's own setting."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    template: Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Reply:
    """A whole reply, or a piece of a streamed one, in which case only the last has a `finish`."""

    text: str
    reasoning: str
    tokens: list[int]
    finish: Literal["stop", "max_tokens", "context"] | None

    def __str__(self) -> str:
        return self.text


class Model:
    """A GGUF file, a checkpoint folder or a hub name, loaded on one device.

    The options are those of the godwit command, with `gpu_memory` in bytes. A prompt is a list of
    chat messages, which goes through the model's template, or else text or token ids, which are
    continued as they are. Threads may share a model, and take turns with it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        precision: Precision = "fast",
        ctx: int | None = None,
        chunk: int | None = None,
        threads: int | None = None,
        quantize: Literal["q8_0", "q4_0"] | None = None,
        yarn: float | None = None,
        gpu_memory: int | None = None,
        kv: Literal["f16", "q8", "turbo", "qjl", "k4v4", "k3v2"] = "f16",
        kv_window: int | None = None,
        ngram_table: Literal["auto", "pinned", "mapped"] = "auto",
        draft: int | None = None,
        draft_model: str | os.PathLike[str] = "",
    ) -> None:
        self._loaded: _native.Model | None = _native.Model(
            model=os.fsencode(model),
            device=device,
            precision=precision,
            ctx=ctx,
            chunk=chunk,
            threads=threads,
            quantize=quantize,
            yarn=yarn,
            gpu_memory=gpu_memory,
            kv=kv,
            kv_window=kv_window,
            ngram_table=ngram_table,
            draft=draft,
            draft_model=os.fsencode(draft_model),
        )
        self._process = os.getpid()
        self._replies: weakref.WeakSet[_native.Reply] = weakref.WeakSet()
        _open_models.add(self)
        for note in self._loaded.notes():
            warnings.warn(note, stacklevel=2)

    @property
    def device(self) -> str:
        """Such as "NVIDIA H100 80GB HBM3" or "CPU (AVX2, 8 threads)"."""
        return self._engine.device()

    @property
    def ctx(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._engine.context()

    @property
    def vocab_size(self) -> int:
        """The width of the logits, which may exceed the tokenizer's vocabulary."""
        return self._engine.vocab_size()

    def tokenize(self, text: str) -> list[int]:
        """The ids of raw text, in which control tokens may be spelled out."""
        call = Call("tokenize")
        return self._engine.tokenize(_utf8(call, "text", call.instance("text", text, str)))

    def detokenize(self, tokens: Tokens) -> str:
        """The text of `tokens`, with U+FFFD for any incomplete character."""
        return self._engine.detokenize(self._checked_ids(Call("detokenize"), "tokens", tokens))

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """The whole reply to a prompt. Ctrl-C stops it."""
        pieces = list(self._start(Call("generate"), prompt, options))
        return Reply(
            text="".join(piece.text for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            tokens=[token for piece in pieces for token in piece.tokens],
            finish=pieces[-1].finish,
        )

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Reply, None, None]:
        """The reply in pieces, each with all that is new. Closing or dropping the stream stops it.

        The model does not wait for the reader.
        """
        return self._start(Call("stream"), prompt, options)

    def logits(self, prompt: Prompt, *, last: int | None = None) -> NDArray[np.float32]:
        """[tokens, vocab_size]: what follows each token of the prompt, or each of the `last`."""
        call = Call("logits")
        ids, _ = self._read_prompt(call, prompt, None)
        rows = len(ids) if last is None else call.count("last", last, 1, len(ids))
        out = np.empty((rows, self.vocab_size), np.float32)
        self._engine.logits(ids, out)
        return out

    def close(self) -> None:
        """Stop any reply and free the model's memory, as leaving a `with` block does."""
        if self._process != os.getpid():
            return  # its threads are in the parent, and cannot be joined
        for reply in list(self._replies):
            reply.cancel()
        self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _engine(self) -> _native.Model:
        if self._loaded is None:
            raise Error("the model is closed")
        if self._process != os.getpid():
            raise Error("a model does not survive fork(): load it in the process that uses it")
        return self._loaded

    def _start(self, call: Call, prompt: Prompt, options: Options) -> Generator[Reply, None, None]:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"{call.op}() got an unexpected keyword argument {min(unknown)!r}")
        ids, opens_reasoning = self._read_prompt(call, prompt, options.get("template"))
        reply = self._engine.reply(call.op, ids, opens_reasoning, **options)
        self._replies.add(reply)
        return _pieces(reply)

    def _read_prompt(
        self, call: Call, prompt: object, template: Mapping[str, Any] | None
    ) -> tuple[list[int], bool | None]:
        """The ids, and for a chat, whether the reply starts inside its reasoning."""
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            messages = [_message(call, f"prompt[{i}]", fields) for i, fields in enumerate(prompt)]
            return self._engine.render(messages, _json_object(call, "template", template or {}))
        if template is not None:
            raise Error(f"{call.op}: template: it applies only to a list of messages")
        if isinstance(prompt, str):
            return self._engine.tokenize(_utf8(call, "prompt", prompt)), None
        return self._checked_ids(call, "prompt", prompt), None

    def _checked_ids(self, call: Call, name: str, tokens: object) -> list[int]:
        if _arrays.is_array(tokens):
            call.shape(name, tokens, 1)
            tokens = tokens.tolist()
        if not isinstance(tokens, Sequence) or isinstance(tokens, str | bytes | bytearray):
            raise call.mistyped(name, "a sequence of token ids", tokens)
        try:
            ids = list(map(operator.index, tokens))
        except TypeError as error:
            raise TypeError(f"{call.op}: {name}: expected token ids, but {error}") from None
        for extreme in (min(ids, default=0), max(ids, default=0)):
            call.count(name, extreme, 0, self.vocab_size - 1)
        return ids


def _message(call: Call, name: str, fields: object) -> tuple[str, str]:
    if not isinstance(fields, Mapping):
        raise call.mistyped(name, "a dict", fields)
    rest = dict(fields)
    role = call.instance(f"{name}['role']", rest.pop("role", None), str)
    _utf8(call, f"{name}['role']", role)
    return role, _json_object(call, name, rest)


def _json_object(call: Call, name: str, fields: object) -> str:
    if not isinstance(fields, Mapping):
        raise call.mistyped(name, "a dict", fields)
    try:
        text = json.dumps(dict(fields), allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{call.op}: {name}: {error}") from None
    _utf8(call, name, text)
    return text


def _utf8(call: Call, name: str, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        found = f"the surrogate U+{ord(text[error.start]):04X}"
        raise call.unexpected(name, "Unicode text", found) from None


def _pieces(reply: _native.Reply) -> Generator[Reply, None, None]:
    try:
        while (piece := Reply(*reply.next())).finish is None:
            yield piece
        yield piece
    finally:
        reply.cancel()


_open_models: weakref.WeakSet[Model] = weakref.WeakSet()


@atexit.register
def _close_models() -> None:
    """No reply may still be running when the process tears down the CUDA runtime."""
    for model in list(_open_models):
        model.close()
