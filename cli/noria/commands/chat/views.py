"""The tables of /stats and /trace."""

import math

from noria.commands.chat.dialogue import Dialogue
from noria.commands.console import table
from noria.commands.reports import counted, streaming_summary
from noria.commands.session import Session
from noria.engine.machine import resident_bytes
from noria.engine.plan import show_size

BAR_CELLS = 10


def _gauge(share: float) -> str:
    filled = round(share * BAR_CELLS)
    return "█" * filled + "░" * (BAR_CELLS - filled)


def _share(part: int, whole: int, noun: str) -> str:
    return f"{part} of {counted(whole, noun)}" + (f" ({part / whole:.0%})" if whole else "")


def model_line(session: Session) -> str:
    engine = session.engine
    name, threads = engine.blueprint.file.paths[0].stem, counted(engine.runtime.settings.threads, "thread")
    return f"{name} on {engine.backend}, {threads}, a window of {engine.visible} tokens"


def stats_table(dialogue: Dialogue) -> str:
    session, totals, conversation = dialogue.session, dialogue.totals, dialogue.conversation
    engine, pages = session.engine, session.engine.pool.held
    used = len(session.sequence.tokens)
    used -= engine.window.evicted(used - 1) if engine.window else 0
    resident, peak = resident_bytes()
    state = pages * engine.runtime.page_bytes
    experts = streaming_summary(engine.runtime.stats())
    rows = {
        "model": model_line(session),
        "context": f"{_share(used, engine.visible, 'token')} {_gauge(used / engine.visible)}",
        "turns": f"{len(conversation.turns)}" + f", {conversation.dropped} out of sight" * bool(conversation.dropped),
        "reused": _share(totals["reused"], totals["prompt"], "prompt token"),
        "generated": counted(totals["generated"], "token"),
        "accepted": _share(totals["accepted"], totals["drafted"], "drafted token") if session.lookup else None,
        "expert cache": experts.removeprefix("experts: ") if experts else "unused: no weights were streamed",
        "memory": f"{show_size(resident)} resident, {show_size(peak)} at the peak, {show_size(state)} of KV in use",
    }
    return table([[label, line] for label, line in rows.items() if line], "<<")


def trace_table(dialogue: Dialogue, count: int) -> str:
    tokenizer = dialogue.session.prompter.tokenizer

    def name(token: int) -> str:
        return repr(tokenizer.piece(token, show_control=True).decode(errors="backslashreplace"))

    rows = [["token", "probability", "", "entropy", "rivals"]]
    for chosen in list(dialogue.trace)[-count:]:
        rivals = [(token, math.exp(logprob)) for token, logprob in chosen.top if token != chosen.id]
        likely = "  ".join(f"{name(token)} {share:.0%}" for token, share in rivals[:2] if share >= 0.01)
        share = math.exp(chosen.logprob)
        rows.append([name(chosen.id), f"{share:.1%}", _gauge(share), f"{chosen.entropy:.2f}", likely])
    return table(rows, "<><><")
