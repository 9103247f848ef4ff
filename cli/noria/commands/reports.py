"""The statistics that follow a run: the speed line, and what -v and --profile add."""

import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from noria.commands.console import table
from noria.engine.plan import show_size
from noria.engine.program import Matmul, Op, Place
from noria.engine.runtime import Stats

if TYPE_CHECKING:
    from noria.engine.generation import Generation


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _label(op: Op) -> str:
    """The same for an operation in every layer."""
    label = op.kind
    if isinstance(op, Matmul):
        label += " " + "+".join(re.sub(r"^blk\.\d+\.|\.weight$", "", weight.name) for weight in op.weights)
    return label if op.place is Place.CPU else f"{label} (GPU)"


def profile_table(profile: list[tuple[Op, float]], before: list[tuple[Op, float]] | None = None) -> str:
    """Time by kind of operation, summed over the layers, less what `before` had counted."""
    totals: dict[str, float] = {}
    for index, (op, seconds) in enumerate(profile):
        totals[_label(op)] = totals.get(_label(op), 0) + seconds - (before[index][1] if before else 0)
    counts, total = Counter(_label(op) for op, _ in profile), sum(totals.values())
    rows = [
        [label, str(counts[label]), f"{seconds * 1e3:.2f}", f"{seconds / (total or 1):.1%}"]
        for label, seconds in sorted(totals.items(), key=lambda item: -item[1])
    ]
    return table([["operation", "count", "ms", "share"], *rows, ["total", "", f"{total * 1e3:.2f}", ""]], "<>>>")


def streaming_summary(stats: Stats) -> str | None:
    """None where no expert was streamed."""
    if not (wanted := stats.expert_hits + stats.expert_misses):
        return None
    summary = (
        f"experts: {stats.expert_hits} hits, {stats.expert_misses} misses ({stats.expert_hits / wanted:.0%} hits), "
        f"{show_size(stats.bytes_read)} read, stalled {stats.stalled_seconds:.2f} s"
    )
    if stats.prefetched:
        summary += f", {stats.prefetches_used / stats.prefetched:.0%} of {stats.prefetched} prefetches used"
    return summary


def speed_line(generation: "Generation", looped: bool) -> str:
    prompt = f"prompt {counted(len(generation.request.prompt), 'token')}"
    if generation.reused:
        prompt += f" ({generation.reused} reused)"
    reply = f"reply {counted(len(generation.output), 'token')}"
    parts = [
        f"{label}, {rate:.1f} t/s" if rate else label
        for label, rate in ((prompt, generation.prefill_rate), (reply, generation.decode_rate))
    ]
    if generation.drafted:
        parts.append(f"{generation.accepted} of {generation.drafted} drafts accepted" + " (it looped)" * looped)
    if compared := generation.pass_stats:
        parts.append(f"between passes: KL {compared['pass_kl']:.3g}, cosine {compared['pass_cosine']:.3f}")
    if generation.finish_reason == "cancelled":
        parts.append("interrupted")
    return " | ".join(parts)


def reply_fields(generation: "Generation", with_logprobs: bool) -> dict[str, Any]:
    """What --json says of any reply."""
    result: dict[str, Any] = {
        "text": generation.reply.text,
        "token_ids": generation.output,
        "finish_reason": generation.finish_reason,
    }
    if with_logprobs:
        result["logprobs"] = [probability._asdict() for probability in generation.probabilities]
    result["seed"] = generation.sampler.seed
    result["stats"] = {
        "prompt_tokens": len(generation.request.prompt),
        "reused_tokens": generation.reused,
        "generated_tokens": len(generation.output),
        "prefill_tps": generation.prefill_rate,
        "decode_tps": generation.decode_rate,
        "prefill_seconds": generation.prefill_seconds,
        "drafted": generation.drafted,
        "accepted": generation.accepted,
        **generation.pass_stats,
    }
    return result
