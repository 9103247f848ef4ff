"""What transformers' decoders have in common, for converters that need it spelled out."""

from noria.files.convert.settings import Settings

LLAMA_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
}
_LAYER_TYPES = {"linear_attention": True, "full_attention": False}


def recurrent_flags(settings: Settings, layers: int) -> list[bool]:
    types = settings.require("layer_types", list)
    if len(types) != layers or not all(isinstance(kind, str) and kind in _LAYER_TYPES for kind in types):
        settings.fail(f"layer_types must name {' or '.join(_LAYER_TYPES)} for each of the {layers} layers")
    return [_LAYER_TYPES[kind] for kind in types]
