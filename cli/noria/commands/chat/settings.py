"""What /set can change: the command line's own options, under their long flags."""

from dataclasses import replace
from typing import Any

from noria.commands.declare import Declaration, declarations
from noria.commands.run_options import LengthOptions, ReasoningOptions, SamplerOptions
from noria.commands.session import Session
from noria.commands.values import choice
from noria.engine.sampling import Sampler
from noria.errors import UsageError

_DECLARED = declarations(SamplerOptions) | declarations(LengthOptions) | declarations(ReasoningOptions)
_FIELDS = {flag.lstrip("-"): field for field, declared in _DECLARED.items() for flag in declared.flags}


def _name(declared: Declaration) -> str:
    return next(flag[2:] for flag in declared.flags if flag.startswith("--"))


SETTINGS = {_name(declared): declared.help for declared in _DECLARED.values()}


def _field(name: str) -> str:
    if (field := _FIELDS.get(name.lower().lstrip("-").replace("_", "-"))) is None:
        raise UsageError(f"no such setting: {name} (there are {', '.join(SETTINGS)})")
    return field


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(repr(item) if isinstance(item, str) else f"{item[0]}{item[1]:+g}" for item in value) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


class Settings:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._at_start = self._values()

    def _values(self) -> dict[str, Any]:
        session, template = self._session, self._session.prompter.template
        return vars(session.sampling) | vars(session.length) | {"reasoning": template.reasoning if template else None}

    def rows(self, name: str | None = None) -> list[list[str]]:
        """The name and value of one setting, or of all."""
        fields = _DECLARED if name is None else [_field(name)]
        return [[_name(_DECLARED[field]), _shown(self._values()[field])] for field in fields]

    def change(self, name: str, text: str) -> None:
        """`default` is the value at the start. A repeatable option gains one more value."""
        field = _field(name)
        declared = _DECLARED[field]
        if text == "default":
            self._apply(field, self._at_start[field])
            return
        try:
            value = declared.parse(text) if declared.parse else choice("on", "off")(text) == "on"
        except ValueError as problem:
            raise UsageError(f"{_name(declared)}: {problem}") from None
        self._apply(field, (*self._values()[field], value) if declared.repeatable else value)

    def _apply(self, field: str, value: Any) -> None:
        session = self._session
        if field in vars(session.length):
            session.length = replace(session.length, **{field: value})
        elif field in vars(session.sampling):
            sampling = replace(session.sampling, **{field: value})
            Sampler(sampling, session.engine.runtime.program.n_logits)  # refuses now what the next reply would
            session.sampling = sampling
        elif session.prompter.template:
            session.prompter.template.reasoning = value
        else:
            raise UsageError("reasoning works through the chat template, and this chat has none")
