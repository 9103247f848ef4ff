"""The tiny models' byte-level BPE vocabulary and chat template."""

import json

import gguf
from gguf.vocab import bytes_to_unicode

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
WORDS = ["Ġthe", "Ġof", "Ġand", "Ġis", "Ġto", "Ġin", "user", "system", "assistant", "Hello", "Ġworld", "ĊĊ", "ĠĠĠĠ"]
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
USER_DEFINED = ["<think>", "</think>"]

MERGES = list(dict.fromkeys((word[:end], word[end]) for word in WORDS for end in range(1, len(word))))
# The token of a byte has the byte's value as its id.
NORMAL = [bytes_to_unicode()[byte] for byte in range(256)] + [left + right for left, right in MERGES]
TOKENS = NORMAL + CONTROL + USER_DEFINED
BOS, EOS = TOKENS.index("<|endoftext|>"), TOKENS.index("<|im_end|>")


def gguf_metadata(size):
    """The tokenizer's keys, with unused tokens up to `size`."""
    padding = [f"[PAD{index}]" for index in range(len(TOKENS), size)]
    groups = {"NORMAL": NORMAL, "CONTROL": CONTROL, "USER_DEFINED": USER_DEFINED, "UNUSED": padding}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS + padding,
        "tokenizer.ggml.token_type": [int(gguf.TokenType[kind]) for kind, group in groups.items() for _ in group],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in MERGES],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def hugging_face_tokenizer():
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(NORMAL)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in USER_DEFINED])
    return tokenizer


TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "bos_token": TOKENS[BOS],
    "eos_token": TOKENS[EOS],
    "chat_template": CHAT_TEMPLATE,
}


def write_tokenizer(folder):
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENIZER_CONFIG))
    hugging_face_tokenizer().save(str(folder / "tokenizer.json"))
