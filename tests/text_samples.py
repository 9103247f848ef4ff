"""Seeded awkward text, and small vocabularies that show where it was cut."""

import functools
import json
import random

import tokenizers

import tiny_vocabulary
from noria.files.gguf_reader import ModelFile
from noria.text.tokenizer import Tokenizer
from noria.text.vocabulary import BYTE_TOKENS, TokenType
from tiny_models import write_gguf

VISIBLE = (
    "the of Hello WORLD camelCase HTTPServer x I a aaa 's 'T 're 'LL 'd ’s ' 1 23 456 7890 3.14 ½ ² ٣٤ Ⅷ "
    """. , ! ? ... ( ) [ ] {} / // \\ _ - + = $ ^ ~ | ` < > " # @ % & * ; : — … « ， 。 ！ 、 € © """
    "é É déjà ß ǅ ʰ Привет мир ΑΒγ ա ა 漢字 中 々 かな カナ ー 한글 नमस्ते ไทย مَرحبا 🙂 👩‍💻 𝐀 𠀀 e\u0301"
)
FRAGMENTS = [
    *VISIBLE.split(),
    *[" "] * 14,
    *["  ", "    ", "\n", "\n", "\n\n", "\r\n", "\r", "\t", "\xa0", "\u3000", "\u200b", "\x0b", "\x85", "\x7f"],
]


def awkward_texts(count, seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randint(1, 24))) for _ in range(count)]


@functools.cache
def _trained(byte_level):
    """Trained on uncut text, so that merges span the places where a rule may or may not cut."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    if byte_level:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = [text if byte_level else text.replace(" ", "▁").replace("🙂", "") for text in awkward_texts(4000, seed=1)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=6000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [" ".join(pair) for pair in model["merges"]]


def trained_vocabulary(model="gpt2", **keys):
    """GGUF metadata. The vocabularies that are not byte-level lack 🙂, and fall back to its bytes."""
    tokens, merges = _trained(model == "gpt2")
    if model == "gpt2":  # these tokens can be had only as whole words
        merges = [merge for rank, merge in enumerate(merges) if rank % 11 != 10]
    control, fallback = ["<unk>", "<s>", "</s>"], [] if model == "gpt2" else BYTE_TOKENS
    types = [TokenType.CONTROL] * 3 + [TokenType.BYTE] * len(fallback) + [TokenType.NORMAL] * len(tokens)
    keys = {"model": model, "tokens": control + fallback + tokens, "token_type": list(map(int, types))} | keys
    keys |= {"scores": [-float(rank) for rank in range(len(types))]} if model == "llama" else {"merges": merges}
    return prefixed({"bos_token_id": 1, "eos_token_id": 2} | keys)


def byte_vocabulary(control=(), user_defined=(), **keys):
    """The tiny models' vocabulary with more special tokens."""
    metadata = tiny_vocabulary.gguf_metadata(0)
    metadata["tokenizer.ggml.tokens"] += [*control, *user_defined]
    metadata["tokenizer.ggml.token_type"] += [3] * len(control) + [4] * len(user_defined)
    return metadata | prefixed(keys)


def prefixed(keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def open_metadata(folder, metadata):
    path = folder / f"vocabulary-{len(list(folder.iterdir()))}.gguf"
    return ModelFile.open(write_gguf(path, {"general.architecture": "llama"} | metadata)).metadata


def open_tokenizer(folder, metadata, notices=None):
    return Tokenizer.from_metadata(open_metadata(folder, metadata), ([] if notices is None else notices).append)
