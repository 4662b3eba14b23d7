"""Token ids against the `tokenizers` library."""

import json
import random
import sysconfig
import unicodedata
from pathlib import Path

import gguf
import pytest
from text_driver import (
    CONTROL_TOKENS,
    OTHER_ADDED_TOKENS,
    PIPELINES,
    ask,
    byte_vocabulary,
    make_tokenizer,
)
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

# The first code point and the size of an alphabet: Latin, combining marks, Greek, Cyrillic, Hebrew,
# Arabic, Devanagari, Tamil, Thai, Tibetan, jamo, Vietnamese, punctuation, kana, Han, Hangul, emoji.
SCRIPTS = [
    (0xC0, 96), (0x300, 48), (0x391, 56), (0x410, 64), (0x5B0, 59), (0x621, 73), (0x900, 128),
    (0xB82, 76), (0xE01, 90), (0xF40, 68), (0x1100, 200), (0x1EA0, 90), (0x2000, 112),
    (0x3041, 190), (0x4E00, 300), (0xAC00, 300), (0x1F600, 80),
]  # fmt: skip
AWKWARD = [
    *" \t\n\r\0\x0b\x0c\x1c\x85\xa0\u180e\u2028\u3000\u200d\ufeff\u0338",
    *["  ", "    ", "\r\n", "\n\n", " \n ", "'s", "'LL", "'Re", "'ſ", "1", "2024", "3.14159", "½٣"],
    *["<|im_", "<|", "|>", "<think", "!!!", "🦤𠮷똻", *CONTROL_TOKENS, *OTHER_ADDED_TOKENS],
]


def mixed_scripts(rng, words):
    lexicon = [
        "".join(chr(first + rng.randrange(size)) for _ in range(rng.randint(1, 6)))
        for first, size in SCRIPTS
        for _ in range(60)
    ]
    pieces = (rng.choice(rng.choice([lexicon, lexicon, AWKWARD, [" "]])) for _ in range(words))
    return "".join(pieces)


@pytest.fixture(scope="module")
def corpus():
    """Over 3 MB: Python's reference manual and library code, then many scripts and odd spacing."""
    library = Path(sysconfig.get_path("stdlib"))
    files = [library / "pydoc_data" / "topics.py", *sorted(library.glob("[a-f]*.py"))]
    text = "".join(file.read_text(encoding="utf-8") for file in files)[:1_800_000]
    rng = random.Random(1)
    documents = [text[at : at + 20_000] for at in range(0, len(text), 20_000)]
    documents += [document.replace("\n", "\r\n") for document in documents[::10]]
    documents += ["", *(mixed_scripts(rng, 5000) for _ in range(60))]
    assert sum(len(document.encode()) for document in documents) > 3_000_000
    return documents


@pytest.fixture(scope="module")
def trained(corpus):
    """A vocabulary and merges learnt across word boundaries, so that a wrong split changes ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=8000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    pieces = [text[at : at + 12] for text in corpus[::4] for at in range(0, len(text), 12)]
    tokenizer.train_from_iterator(pieces, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    # The last tokens lose their merges, and so tell ignore_merges from its absence.
    return model["vocab"], [tuple(merge) for merge in model["merges"][:-2000]]


def write_gguf(tokenizer, pipeline, path):
    description = json.loads(tokenizer.to_str())
    tokens = [tokenizer.id_to_token(i) for i in range(tokenizer.get_vocab_size())]
    types = [gguf.TokenType.NORMAL] * len(tokens)
    for added in description["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        types[added["id"]] = kind
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pipeline)
    writer.add_token_list([*tokens, "[PAD]"])
    writer.add_token_types([*types, gguf.TokenType.UNUSED])
    writer.add_token_merges([" ".join(merge) for merge in description["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.token_to_id("<|begin_of_text|>") or 0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def assert_same_ids(tokenizer, paths, texts):
    expected = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    decoded = tokenizer.decode_batch(expected, skip_special_tokens=False)
    for path in paths:
        replies = ask(path, [{"text": text} for text in texts])
        wrong = [
            text
            for text, ids, spelling, reply in zip(texts, expected, decoded, replies, strict=True)
            if reply != {"ids": ids, "decoded": spelling}
        ]
        assert not wrong, f"{path}: {len(wrong)} texts differ, such as {wrong[0][:2000]!a}"


def check(tokenizer, folder, texts):
    tokenizer.save(str(folder / "tokenizer.json"))
    assert_same_ids(tokenizer, [folder], texts)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_each_pipeline_from_json_and_gguf(pipeline, trained, corpus, tmp_path):
    tokenizer = make_tokenizer(models.BPE(*trained), pipeline)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    vocabulary_file = write_gguf(tokenizer, pipeline, tmp_path / "model.gguf")
    texts = corpus if pipeline in ("qwen35", "llama-bpe") else corpus[::4]
    assert_same_ids(tokenizer, [tmp_path, vocabulary_file], texts)


def test_hub_model_from_json_and_gguf(hub_model, corpus, tmp_path):
    tokenizer = Tokenizer.from_file(str(hub_model / "tokenizer.json"))
    vocabulary_file = write_gguf(tokenizer, "smollm", tmp_path / "model.gguf")
    assert_same_ids(tokenizer, [hub_model, vocabulary_file], corpus)


def test_tiny_flash_next(tiny, corpus):
    assert_same_ids(Tokenizer.from_file(str(tiny / "tokenizer.json")), [tiny], corpus[::3])


def test_every_character_is_classed_and_normalised_alike(tmp_path):
    """Each probe merges with the byte after it exactly when the two share a word."""
    vocabulary = byte_vocabulary()
    merges = [(probe, byte) for probe in "a1!" for byte in vocabulary]
    vocabulary |= {left + right: 256 + i for i, (left, right) in enumerate(merges)}
    uniform = [(0x3500, 0x4D00), (0x4F00, 0x9F00), (0xAD00, 0xF800), (0x20100, 0x2A600)]
    codes = [*range(0x32400), *range(0xE0000, 0xE0200), 0x10FFFF]
    characters = [chr(c) for c in codes if not any(low <= c < high for low, high in uniform)]

    def in_groups(probes):
        return ["\n".join(probes[at : at + 32]) for at in range(0, len(probes), 32)]

    classes = in_groups([f"a{c}\n1{c}\n!{c}" for c in characters])
    orders = in_groups(
        [f"\u0345{c}\u0334 {unicodedata.normalize('NFD', c)} 가{c}" for c in characters]
    )
    for pipeline, texts in [("qwen35", classes + orders), ("llama-bpe", classes)]:
        check(make_tokenizer(models.BPE(vocabulary, merges), pipeline), tmp_path, texts)


def test_added_tokens_that_overlap_or_are_normalised(tmp_path):
    tokenizer = make_tokenizer(models.BPE(byte_vocabulary(), []), "qwen35")
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["ab", "abba", "b b"]])
    tokenizer.add_tokens([AddedToken(text, normalized=True) for text in ["aa", "aab", "\u00e1b"]])
    rng = random.Random(2)
    texts = ["".join(rng.choices("aab \u0301", k=12)) for _ in range(2000)]
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    replies = ask(tmp_path, [{"text": text} for text in texts])
    assert [reply["ids"] for reply in replies] == [tokenizer.encode(text).ids for text in texts]


def test_very_long_words(trained, tmp_path):
    texts = [unit * 100_000 + "x" for unit in [" ", "e", "\n", " \n", "=", "7", "\u0301\u0323"]]
    check(make_tokenizer(models.BPE(*trained), "qwen35"), tmp_path, texts)
