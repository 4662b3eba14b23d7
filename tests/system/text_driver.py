"""Talks to tests/text/driver.cpp, and makes tokenizers for it to load."""

import json

from conftest import COMMAND, run
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
    processors,
)

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|begin_of_text|>"]
OTHER_ADDED_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

# By the name that GGUF gives each pipeline.
PIPELINES = ["qwen35", "qwen2", "llama-bpe", "smollm", "gpt-2"]
QWEN35_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|"
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = QWEN35_PATTERN.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
PATTERNS = {
    "qwen35": QWEN35_PATTERN,
    "qwen2": QWEN2_PATTERN,
    "llama-bpe": QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
}


def ask(model, requests):
    """The driver's reply to each request."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    replies = run(COMMAND.parent / "tests" / "text_driver", model, stdin=lines).stdout
    # Not splitlines(), which also cuts at characters that JSON leaves in strings.
    return [json.loads(line) for line in replies.split("\n")[:-1]]


def make_tokenizer(model, pipeline):
    """A tokenizer around the BPE `model`, set up as the family's released ones are."""
    tokenizer = Tokenizer(model)
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pipeline not in PATTERNS)]
    if pipeline in PATTERNS:
        steps.insert(0, pre_tokenizers.Split(Regex(PATTERNS[pipeline]), "isolated"))
    if pipeline == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if pipeline.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in OTHER_ADDED_TOKENS])
    if pipeline == "llama-bpe":
        tokenizer.model.ignore_merges = True
        bos = "<|begin_of_text|>"
        frame = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), frame])
    return tokenizer


def byte_vocabulary():
    return {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
