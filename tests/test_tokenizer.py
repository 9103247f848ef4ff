import json
import math
import random

import pytest
import tokenizers
from tokenizers import Regex, pre_tokenizers

import tiny_vocabulary
from noria.errors import NoriaError
from noria.files.gguf_reader import ModelFile
from noria.text import merging
from noria.text.split_rules import RULES, find_rule, identify_rule, word_splitter
from noria.text.tokenizer import Tokenizer
from text_samples import awkward_texts, byte_vocabulary, open_metadata, open_tokenizer, prefixed, trained_vocabulary
from tiny_models import write_gguf

KINDS = {
    "byte-level": lambda: trained_vocabulary(pre="llama-bpe"),
    "sentencepiece": lambda: trained_vocabulary("llama", add_space_prefix=False),
    "gemma4": lambda: trained_vocabulary("gemma4"),
}
TOKEN = {text: token for token, text in enumerate(tiny_vocabulary.TOKENS)}


def test_public_vectors(format_files):
    files = sorted((format_files / "vocab").glob("*.gguf"))
    assert files
    for path in files:
        tokenizer = Tokenizer.from_metadata(ModelFile.open(path).metadata)
        texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        lines = path.with_suffix(".gguf.out").read_text().splitlines()
        for text, line in zip(texts, lines, strict=True):
            ids = tokenizer.encode(text, bos=False, parse_special=False)
            assert ids == list(map(int, line.split())), (path.name, text)


@pytest.mark.parametrize("names", [rule.names for rule in RULES] + ["llama", "gemma4"], ids=lambda n: n.split()[0])
def test_agrees_with_llama_cpp(tmp_path, names):
    llama_cpp = pytest.importorskip("llama_cpp")
    for index, name in enumerate(names.split()):
        vocabulary = trained_vocabulary(name) if name in ("llama", "gemma4") else trained_vocabulary(pre=name)
        path = write_gguf(tmp_path / f"{name}.gguf", {"general.architecture": "llama"} | vocabulary)
        theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        ours = Tokenizer.from_metadata(ModelFile.open(path).metadata)
        for text in awkward_texts(60 if index else 500):
            assert ours.encode(text) == theirs.tokenize(text.encode()), (name, text)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "It|'s| | camelCase|'|LL| 12345|!/|\n| 漢字a"),
        ("smollm", "It|'s| | camelCase|'|LL| |1|2|3|4|5|!/|\n| 漢字a"),
        ("llama-bpe", "It|'s| | camelCase|'LL| |123|45|!/\n| 漢字a"),
        ("qwen2", "It|'s| | camelCase|'LL| |1|2|3|4|5|!/\n| 漢字a"),
        ("tekken", "It|'s| | camel|Case|'LL| |1|2|3|4|5|!/\n| 漢字a"),
        ("gpt-4o", "It's| | camel|Case'LL| |123|45|!/\n| 漢字a"),
        ("kimi-k2", "It's| | camelCase'LL| |123|45|!/\n| |漢字|a"),
        ("deepseek-v3", "It|'s| | camelCase|'LL| |123|45|!/\n| |漢字|a"),
        ("falcon", "It|'|s| | camelCase|'|LL| |123|45|!/|\n| 漢字a"),
    ],
)
def test_where_rules_cut(name, words):
    text = words.replace("|", "")
    cuts = word_splitter(find_rule(name)).pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == words


def merge_by_score(text, scores):
    symbols = list(text)
    while len(symbols) > 1:
        at = max(range(len(symbols) - 1), key=lambda i: scores.get(symbols[i] + symbols[i + 1], -math.inf))
        if symbols[at] + symbols[at + 1] not in scores:
            break
        symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
    return symbols


def test_sentencepiece_merges_by_score_and_not_by_id(tmp_path):
    metadata = trained_vocabulary("llama", add_bos_token=False)
    random.Random(0).shuffle(metadata["tokenizer.ggml.scores"])
    tokenizer = open_tokenizer(tmp_path, metadata)
    tokens = tokenizer.vocabulary.tokens
    scores = dict(zip(tokens, metadata["tokenizer.ggml.scores"], strict=True))
    for text in awkward_texts(200):
        text = text.replace("🙂", "x")
        expected = merge_by_score("▁" + text.replace(" ", "▁"), scores)
        assert [tokens[token] for token in tokenizer.encode(text)] == expected
    assert [tokens[token] for token in tokenizer.encode("🙂")] == ["▁", "<0xF0>", "<0x9F>", "<0x99>", "<0x82>"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_first_short_text_gets_the_ids_of_the_whole_model(tmp_path, kind):
    metadata = open_metadata(tmp_path, KINDS[kind]())
    warm = Tokenizer.from_metadata(metadata)
    warm.encode("x " * len(warm))
    for text in [*awkward_texts(30), *awkward_texts(10, seed=1)]:
        ids = Tokenizer.from_metadata(metadata).encode(text)
        assert ids == warm.encode(text)
        assert warm.decode(ids) == text


@pytest.mark.parametrize(
    "metadata",
    [*KINDS.values(), lambda: trained_vocabulary(pre="deepseek-llm"), lambda: trained_vocabulary(pre="gpt-4o")],
)
def test_long_runs_and_nul_lose_nothing(tmp_path, metadata):
    tokenizer = open_tokenizer(tmp_path, metadata())
    for text in ("A" * 100_000, " " * 100_000 + "x", "7" * 100_000, "a\0b"):
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("name", [rule.names.split()[0] for rule in RULES] + ["llama", "gemma4"])
def test_a_long_text_is_cut_only_where_that_changes_no_id(tmp_path, monkeypatch, name):
    vocabulary = trained_vocabulary(name) if name in ("llama", "gemma4") else trained_vocabulary(pre=name)
    tokenizer, text = open_tokenizer(tmp_path, vocabulary), "\n".join(awkward_texts(800))
    whole = tokenizer.encode(text)
    assert len(text) < merging.PART_CHARACTERS
    monkeypatch.setattr(merging, "PART_CHARACTERS", 1)
    assert tokenizer.encode(text) == whole


def test_invalid_text_is_an_error(tmp_path):
    with pytest.raises(NoriaError, match="not valid UTF-8 at character 4"):
        open_tokenizer(tmp_path, byte_vocabulary()).encode(b"caf\xe9".decode(errors="surrogateescape"))


def test_a_byte_that_the_vocabulary_lacks_is_reported_once(tmp_path):
    metadata, notices = byte_vocabulary(), []
    metadata["tokenizer.ggml.tokens"][4] = "gone"
    tokenizer = open_tokenizer(tmp_path, metadata, notices)
    assert tokenizer.encode("a\x04b") == tokenizer.encode("a\x04\x04b") == [97, 98]
    assert len(notices) == 1
    assert "U+0004" in notices[0]


def test_a_missing_pre_tokenizer_is_the_default_with_one_notice(tmp_path):
    notices = []
    missing = open_tokenizer(tmp_path, trained_vocabulary(), notices)
    default = open_tokenizer(tmp_path, trained_vocabulary(pre="default"), notices)
    assert all(missing.encode(text) == default.encode(text) for text in awkward_texts(20))
    assert len(notices) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "mystery-9"}, "'mystery-9'"),
        ({"model": "bert"}, "'bert'"),
        ({"eos_token_id": 99999}, "eos_token_id is 99999, outside"),
        ({"eos_token_ids": [1, 99999]}, "eos_token_ids is 99999, outside"),
        ({"bos_token_id": "one"}, "bos_token_id"),
        ({"token_type": [1, 1]}, "2 entries"),
        ({"merges": None}, "merges"),
        ({"merges": [1, 2]}, "merges"),
        ({"tokens": None}, "no vocabulary"),
    ],
)
def test_bad_metadata_is_named(tmp_path, keys, message):
    with pytest.raises(NoriaError, match=message):
        open_tokenizer(tmp_path, byte_vocabulary(**keys))


def test_user_defined_tokens_print_and_control_tokens_do_not(tmp_path):
    tokenizer = open_tokenizer(tmp_path, byte_vocabulary())
    text = "<|im_start|><think>x"
    assert tokenizer.encode(text) == [TOKEN["<|im_start|>"], TOKEN["<think>"], ord("x")]
    assert tokenizer.decode(tokenizer.encode(text)) == "<think>x"
    assert tokenizer.encode(text, parse_special=False) == [*b"<|im_start|>", TOKEN["<think>"], ord("x")]


def test_the_longest_special_token_wins(tmp_path):
    tokenizer = open_tokenizer(tmp_path, byte_vocabulary(user_defined=["ab", "bcd"]))
    assert [tokenizer.piece(token) for token in tokenizer.encode("abcdab")] == [b"a", b"bcd", b"ab"]


def test_raw_text_has_one_bos(tmp_path):
    tokenizer = open_tokenizer(tmp_path, byte_vocabulary(add_bos_token=True))
    assert tokenizer.encode("x") == tokenizer.encode("<|endoftext|>x") == [tiny_vocabulary.BOS, ord("x")]
    assert tokenizer.encode("") == [tiny_vocabulary.BOS]
    assert tokenizer.encode("x", bos=False) == [ord("x")]


@pytest.mark.parametrize(
    ("control", "declared", "ends"),
    [
        ("<|eot_id|> <|eom_id|> <|python_tag|>", {}, "<|eot_id|> <|eom_id|>"),
        ("<a> <b> <c>", {"eot_token_id": "<a>", "eom_token_id": "<b>"}, "<a> <b>"),
        ("[gMASK] <|user|> <|assistant|> <|observation|>", {}, "<|user|> <|observation|>"),
        ("<|user|> <|end|>", {}, "<|end|>"),
        ("<|return|> <|call|> <|end|>", {"eot_token_id": "<|end|>"}, "<|return|> <|call|>"),
    ],
)
def test_end_tokens(tmp_path, control, declared, ends):
    names = tiny_vocabulary.TOKENS + control.split()
    keys = {key: names.index(name) for key, name in declared.items()}
    tokenizer = open_tokenizer(tmp_path, byte_vocabulary(control.split(), **keys))
    assert {names[token] for token in tokenizer.end_tokens} == {"<|endoftext|>", "<|im_end|>", *ends.split()}


def test_a_tokenizer_json_replaces_the_models(tmp_path):
    theirs = tiny_vocabulary.hugging_face_tokenizer()
    theirs.normalizer = tokenizers.normalizers.Lowercase()
    theirs.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True, rstrip=True)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours = Tokenizer.from_json(tmp_path / "tokenizer.json", open_metadata(tmp_path, byte_vocabulary(pre="unknown")))
    for text in [*awkward_texts(50), "Hello <mask> world<|im_end|><think>"]:
        assert ours.encode(text) == theirs.encode(text).ids
    assert tiny_vocabulary.EOS in ours.end_tokens
    assert ours.decode(ours.encode("é <|im_end|><think>")) == "é <think>"


def test_a_tokenizer_json_that_adds_a_space_only_at_the_start(tmp_path):
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, "a": 1, "▁a": 2}, [("▁", "a")]))
    theirs.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    theirs.add_special_tokens(["<s>"])
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours = Tokenizer.from_json(tmp_path / "tokenizer.json", open_metadata(tmp_path, prefixed({"model": "none"})))
    for text in ("a<s>a", "<s>a a"):
        assert ours.encode(text) == theirs.encode(text).ids


@pytest.mark.parametrize("content", [None, b"", b"<html>", b"[]", b'{"model": 1}', b"\xff\xfe\xfd"])
def test_a_bad_tokenizer_json_is_named(tmp_path, content):
    metadata, path = open_metadata(tmp_path, byte_vocabulary()), tmp_path / "bad.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(NoriaError, match=r"bad\.json"):
        Tokenizer.from_json(path, metadata)


def described(pre_tokenizer, **model):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({}, [], **model))
    if isinstance(pre_tokenizer, str):
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pre_tokenizer), "isolated"), byte_level])
    tokenizer.pre_tokenizer = pre_tokenizer
    return json.loads(tokenizer.to_str())


def test_identifies_publishers_pre_tokenizers():
    suffix, lead, spaces = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
    llama3 = suffix + "|" + lead + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + spaces
    qwen2 = llama3.replace("{1,3}", "")
    qwen35 = qwen2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    tekken = rf"{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + spaces
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert identify_rule(described(gpt2)) == "gpt-2"
    assert identify_rule(described(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), gpt2]))) == "smollm"
    assert identify_rule(described(llama3, ignore_merges=True)) == "llama-bpe"
    assert identify_rule(described(llama3)) == "dbrx"
    assert identify_rule(described(qwen2)) == "qwen2"
    assert identify_rule(described(qwen35)) == "qwen35"
    assert identify_rule(described(tekken, ignore_merges=True)) == "tekken"
    with pytest.raises(NoriaError, match="Whitespace"):
        identify_rule(described(pre_tokenizers.Whitespace()))


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.names.split()[0])
def test_the_probe_tells_the_rules_apart(rule):
    found = find_rule(identify_rule(described(word_splitter(rule), ignore_merges=rule.whole_words)))
    assert (found.patterns, found.whole_words) == (rule.patterns, rule.whole_words)
