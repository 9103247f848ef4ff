"""The rules that cut text into words before byte-level BPE, under GGUF's `tokenizer.ggml.pre` names.

Each rule cuts as llama.cpp does, also where that only approximates the publisher's pattern.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import pre_tokenizers

from noria.errors import NoriaError


class SplitRule(NamedTuple):
    names: str  # separated by spaces; a conversion writes the first
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False  # where the file does not say


_SUFFIX = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = rf"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}\x{2f800}-\x{2fa1f}"
_EAST_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_GPT4 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_SEED = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED_WORD}{_SUFFIX}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_KIMI = rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_SUFFIX}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # The publisher lists the cased letters, less a few alphabets.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"(?<!\s)\s++\z",
    _EAST_ASIAN,
    r"\p{N}+",
)

RULES = (
    SplitRule("gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4", (_GPT2,)),
    SplitRule("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", (r"\p{N}", _GPT2)),
    SplitRule("llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2", (_GPT4,), True, True),
    SplitRule("glm4 glm5", (_GPT4,), True),
    SplitRule("dbrx smaug-bpe chatglm-bpe", (_GPT4,)),
    SplitRule("qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez kormo solar-open grok-2", (_QWEN2,)),
    SplitRule("bailingmoe bailingmoe2 llada-moe domyn-edge", (_QWEN2,)),
    SplitRule("qwen35", (_QWEN35,)),
    SplitRule("seed-coder", (_SEED,)),
    SplitRule("tekken pixtral", (_TEKKEN,), True, True),
    SplitRule("gpt-4o llama4 kanana2 minimax-m2 talkie", (_GPT4O,)),
    SplitRule("kimi-k2", (_KIMI,)),
    SplitRule("deepseek-v3 hunyuan-dense joyai-llm", _DEEPSEEK3),
    SplitRule("deepseek-llm", _DEEPSEEK_LLM),
    SplitRule("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")),
    SplitRule("falcon", (r"[\p{P}$+<=>^~|`]+", _GPT2, r"[0-9]{3}")),
    SplitRule("bloom poro-chat gpt3-finnish", (_BLOOM,)),
    SplitRule("viking", (_BLOOM, r"\p{N}")),
    SplitRule("default", (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}")),
)


def find_rule(name: str) -> SplitRule:
    for rule in RULES:
        if name in rule.names.split():
            return rule
    raise NoriaError(f"unknown pre-tokenizer {name!r} in tokenizer.ggml.pre; pass the model's own with --vocab")


def word_splitter(rule: SplitRule) -> Any:
    """The rule as a pre-tokenizer of the `tokenizers` library."""
    cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
    return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_PROBE = (
    "It's HE'LL we've camelCase HTTPServer (x_y).z $5+3=8 `q` a/b;\n/c 1234567 x12   34 ٣٤٥٦ déjà Привет "
    "漢字abcかな 한글，。 🙂🙂 !?\n\n \n\tend \r\n  two  "
)
# Converters disagree on combining marks, so those only break ties.
_MARKS_PROBE = "e\u0301e नमस्ते"


def identify_rule(description: Mapping[str, Any]) -> str:
    """The name of the rule that cuts text as this parsed tokenizer.json does."""
    bare = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "pre_tokenizer": description.get("pre_tokenizer")}
    try:
        theirs = tokenizers.Tokenizer.from_str(json.dumps(bare)).pre_tokenizer
    except Exception as error:  # the library raises nothing narrower
        raise NoriaError(f"tokenizer.json has an invalid pre-tokenizer: {error}") from error

    def agrees(rule: SplitRule, text: str) -> bool:
        return bool(word_splitter(rule).pre_tokenize_str(text) == theirs.pre_tokenize_str(text))

    matches = [rule for rule in RULES if theirs is not None and agrees(rule, _PROBE)]
    if not matches:
        raise NoriaError(f"tokenizer.json has an unsupported pre-tokenizer: {json.dumps(bare['pre_tokenizer'])}")
    whole_words = bool(description.get("model", {}).get("ignore_merges"))
    best = max(matches, key=lambda rule: (agrees(rule, _MARKS_PROBE), rule.whole_words == whole_words))
    return best.names.split()[0]
