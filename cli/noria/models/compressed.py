"""DeepSeek V4's attention: a short window, and entries that each pool some earlier positions."""

from noria.engine.binding import lib
from noria.engine.latent_ops import Entries, Grouped, Index, Latent, Store
from noria.engine.program import Buffer, FixedState, Norm
from noria.models.blocks import Decoder, ones
from noria.models.latent import HEADS, low_rank_queries, raise_queries, read_stack
from noria.models.rope import read_near_and_far

INDEXED_RATIO = 4  # at this ratio the pools overlap, and an indexer chooses among the entries
MAX_WINDOW = MAX_CHOSEN = 4096


class CompressedAttention:
    def __init__(self, model: Decoder) -> None:
        self._model, source = model, model.source
        self._heads = source.count("attention.head_count")
        self._size = source.count("attention.key_length", most=lib.NORIA_MAX_LATENT_SIZE)
        self._window = source.count("attention.sliding_window", most=MAX_WINDOW)
        self._groups = source.count("attention.output_group_count")
        if self._heads % self._groups:
            source.refuse("attention.output_group_count", f"a divisor of the {self._heads} heads")
        self._near, self._far = read_near_and_far(source, self._size, model.context_length)

    def attend(self) -> Buffer:
        """Returns each head's result."""
        model, size = self._model, self._size
        ratio = model.source.count("attention.compress_ratios", least=0, most=lib.NORIA_MAX_RATIO, layer=model.layer)
        frequencies = self._far if ratio else self._near
        low = low_rank_queries(model)
        key = Store(
            input=model.project(model.buffer("latent", size), "attn_norm", {"attn_kv": size}, None),
            output=model.buffer("key", size),
            norm=model.norm(model.name("attn_kv_a_norm"), size),
            rope_frequencies=frequencies,
        )
        latent = Latent(
            recent=model.emit(key),
            fixed_state=FixedState(model.name("window"), 0, size, self._window - 1),
            state=self._compress("attn_compressor", size, ratio) if ratio else None,
            chosen=self._choose(low) if ratio == INDEXED_RATIO else None,
            input=raise_queries(model, low, "attn_q_b", model.buffer("queries", self._heads * size), HEADS),
            output=model.buffer("mixed", self._heads * size),
            heads=self._heads,
            sinks=model.source.vector(model.name("attn_sinks.weight"), self._heads),
            query_norm=Norm(ones(size), model.epsilon),
            rope_frequencies=frequencies,
            scale=size**-0.5,
            split=HEADS,
        )
        return model.emit(latent)

    def project(self, mixed: Buffer, into: str) -> None:
        model, groups, rank = self._model, self._groups, self._model.source.count("attention.output_lora_rank")
        stack = read_stack(
            model.source, model.name("attn_output_a.weight"), mixed.width // groups, rank, groups, flat=True
        )
        low = model.emit(Grouped(input=mixed, output=model.buffer("attended", groups * rank), stack=stack, split=HEADS))
        model.add_to_hidden(low, "attn_output_b", into)

    def _compress(self, name: str, size: int, ratio: int) -> Entries:
        model, pools = self._model, 2 if ratio == INDEXED_RATIO else 1
        parts = {f"{name}_kv": pools * size, f"{name}_gate": pools * size}
        state = Entries.of(model.name(name), size, ratio)
        model.emit(
            Store(
                input=model.project(model.buffer("pooled", 2 * pools * size), "attn_norm", parts, None),
                output=model.buffer("entry", size),
                state=state,
                fixed_state=FixedState(model.name(f"{name}_pool"), 0, 2 * pools * size, pools * ratio - 1),
                gate_biases=model.source.as_vector(model.name(f"{name}_ape.weight"), pools * size, ratio),
                norm=model.norm(model.name(f"{name}_norm"), size),
                rope_frequencies=self._far,
            )
        )
        return state

    def _choose(self, low: Buffer) -> Buffer:
        """The published scores are divided by the roots of the heads and of their size, which changes no choice."""
        model, source = self._model, self._model.source
        heads = source.count("attention.indexer.head_count")
        size = source.count("attention.indexer.key_length", most=lib.NORIA_MAX_LATENT_SIZE)
        index = Index(
            state=self._compress("indexer_compressor", size, INDEXED_RATIO),
            head_weights=model.project(model.buffer("head_weights", heads), "attn_norm", {"indexer.proj": heads}, None),
            input=raise_queries(model, low, "indexer.attn_q_b", model.buffer("index_queries", heads * size), None),
            output=model.buffer("chosen", source.count("attention.indexer.top_k", most=MAX_CHOSEN)),
            rope_frequencies=self._far,
        )
        return model.emit(index)
