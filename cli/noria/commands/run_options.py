"""The options of the commands that generate replies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from noria.commands.declare import option, switch
from noria.commands.inputs import read_text
from noria.commands.values import INT32_MAX, choice, file_name, json_object, real, stop_string, unicode_text, whole
from noria.errors import NoriaError, UsageError


@dataclass
class ChatOptions:
    """Prompt"""

    interactive: bool = switch("-i", "--interactive", help="Chat. With a pipe, each line is one message.")
    single_turn: bool = switch("-st", "--single-turn", help="Exit after one reply, as is the default with a prompt.")


@dataclass
class PromptOptions:
    """Prompt"""

    system: str | None = option(
        "-sys", "--system", "--system-prompt", parse=unicode_text, metavar="TEXT", help="The system message."
    )
    system_file: str | None = option(
        "-sysf", "--system-prompt-file", parse=file_name, metavar="FILE", help="The same, from a file."
    )
    raw: bool = switch("--raw", "-no-cnv", "--no-conversation", help="Continue the text, without the chat template.")
    chat: bool = switch("--chat", "-cnv", "--conversation", help="Apply the chat template, as is the default.")
    template_file: str | None = option(
        "--chat-template-file", parse=file_name, metavar="FILE", help="A Jinja template that replaces the model's."
    )
    template_variables: Mapping[str, Any] | None = option(
        "--chat-template-kwargs", parse=json_object, metavar="JSON", help="Variables for the template."
    )

    def __post_init__(self) -> None:
        if self.raw and (self.chat or self.template_file is not None or self.template_variables):
            raise UsageError("--raw uses no chat template, so it cannot go with --chat or --chat-template-*")
        if self.system is not None and self.system_file is not None:
            raise UsageError("-sys and -sysf each give the system message; use one of them")


@dataclass
class LengthOptions:
    """Length"""

    n_predict: int | None = option(
        "-n", "--n-predict", "--predict", parse=whole(-2), help="The most tokens in a reply. Default: no limit."
    )
    stop: tuple[str, ...] = option(
        "-r",
        "--stop",
        "--reverse-prompt",
        parse=stop_string,
        metavar="TEXT",
        repeatable=True,
        help="End the reply before this text. Repeatable.",
    )
    ignore_eos: bool = switch("--ignore-eos", help="Never choose an end token.")

    @property
    def max_tokens(self) -> int | None:
        return None if self.n_predict is None or self.n_predict < 0 else self.n_predict


@dataclass
class SchemaOptions:
    """Output"""

    schema: Mapping[str, Any] | None = option(
        "-j", "--json-schema", parse=json_object, metavar="JSON", help="Hold the answer to a JSON schema; {} is any."
    )
    schema_file: str | None = option(
        "-jf", "--json-schema-file", parse=file_name, metavar="FILE", help="The same, from a file."
    )

    def read(self) -> Mapping[str, Any] | None:
        if self.schema_file is None:
            return self.schema
        if self.schema is not None:
            raise UsageError("-j and -jf each give the schema; use one of them")
        try:
            return json_object(read_text(self.schema_file))
        except ValueError as problem:
            raise NoriaError(f"{self.schema_file}: {problem}") from None


@dataclass
class ReasoningOptions:
    """Prompt"""

    reasoning: str = option(
        "-rea",
        "--reasoning",
        parse=choice("on", "off", "auto"),
        metavar="on|off|auto",
        default="auto",
        help="Whether a model that can think first does.",
    )


def _logit_bias(text: str) -> tuple[int, float]:
    from noria.engine.sampling import parse_logit_bias

    return parse_logit_bias(text)


@dataclass
class SamplerOptions:
    """Sampling (defaults come from the model file, else they are llama.cpp's)"""

    temperature: float | None = option("--temp", "--temperature", parse=real(), help="0 is greedy (0.8).")
    top_k: int | None = option("--top-k", parse=whole(-INT32_MAX), help="Keep the N likeliest; 0 is off (40).")
    top_p: float | None = option("--top-p", parse=real(0, 1), help="Keep this much probability (0.95).")
    min_p: float | None = option("--min-p", parse=real(0, 1), help="Drop what is below this share of the best (0.05).")
    repeat_penalty: float | None = option("--repeat-penalty", parse=real(0), help="1 is off (1).")
    repeat_last_n: int | None = option(
        "--repeat-last-n", parse=whole(-1), help="The tokens that penalties see; -1 for all (64)."
    )
    frequency_penalty: float | None = option("--frequency-penalty", parse=real(), help="For each earlier use (0).")
    presence_penalty: float | None = option("--presence-penalty", parse=real(), help="For any earlier use (0).")
    no_repeat_ngram: int | None = option("--no-repeat-ngram", parse=whole(0), help="Never repeat N tokens in a row.")
    logit_bias: tuple[tuple[int, float], ...] = option(
        "-l",
        "--logit-bias",
        parse=_logit_bias,
        metavar="ID+BIAS",
        repeatable=True,
        help="Such as 15043+1 or 15043-inf. Repeatable.",
    )
    seed: int | None = option("-s", "--seed", parse=whole(-1, 2**64 - 1), help="Default: a new one for each reply.")


@dataclass
class DraftOptions:
    """Lookup (each of these turns it on)"""

    pld: bool = switch("--pld", help="Draft tokens from earlier text and check them in one step; same output.")
    k: int | None = option("--pld-k", parse=whole(1, 255), help="The longest draft.")
    ngram: int | None = option("--pld-ngram", parse=whole(1), help="The shortest match to draft from.")
    min_history: int | None = option("--pld-min-hist", parse=whole(0), help="Tokens needed before the first draft.")
    adaptive: bool | None = switch(
        "--pld-adaptive/--pld-fixed-k", default=None, help="Fit each draft's length to what pays (default), or not."
    )
    no_guard: bool = switch("--pld-no-guard", help="Draft repetitive text too.")
    guard_distinct: int | None = option("--pld-guard-distinct", parse=whole(0), help="Different tokens a draft needs.")
    guard_tail: int | None = option("--pld-guard-tail", parse=whole(0), help="A run this long is drafted no further.")
    loop_warn: int | None = option("--pld-loop-warn", parse=whole(0), help="Warn after this many tokens of a loop.")
    draft_passes: int | None = option(
        "--draft-passes", parse=whole(1), help="Let a looped model also draft for itself, in N passes."
    )


@dataclass
class RetrievalOptions:
    """Context"""

    paths: tuple[str, ...] = option(
        "--context",
        parse=file_name,
        metavar="PATH",
        repeatable=True,
        help="Give each question this file or folder, or the passages of it that match. Repeatable.",
    )
    passage_tokens: int | None = option(
        "--context-tokens",
        parse=whole(1),
        help="The most tokens of those. Default: the window for whole files, and at most 8192 of passages.",
    )


@dataclass
class StateOptions:
    """Context"""

    prompt_cache: str | None = option(
        "--prompt-cache",
        parse=file_name,
        metavar="FILE",
        help="Keep the computed prompt in this file, and reuse it next time.",
    )
    read_only: bool = switch("--prompt-cache-ro", help="Use the prompt cache, but never write it.")
    reset: bool = switch("--reset", help="In a chat, let no turn see the earlier ones.")


@dataclass
class ProbabilityOptions:
    """Output"""

    logprobs: int | None = option(
        "--logprobs",
        parse=whole(0),
        help="Add each token's log-probability and its N likeliest rivals; implies --json.",
    )


@dataclass
class ReplyOptions:
    """Output"""

    no_stream: bool = switch("--no-stream", help="Print each reply once it is whole.")
    version: bool = switch("--version", help="Show the version and exit.")
