"""Options as dataclass fields, so that each is declared once and any command can take a group of them.

A command is a function whose parameters are such dataclasses. A parameter of type `list[Group]` takes
comma lists for the group's options, and receives every combination. A dataclass whose fields are groups stands for
all of them.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Any, get_args, get_origin

import typer

from noria.commands.values import split_list
from noria.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Declaration:
    flags: tuple[str, ...]
    help: str
    parse: Callable[[str], Any] | None
    metavar: str | None
    repeatable: bool


def option(
    *flags: str,
    help: str,
    parse: Callable[[str], Any] = str,
    metavar: str = "N",
    default: Any = None,
    repeatable: bool = False,
) -> Any:
    """A field for an option that takes a value. A repeatable one holds a tuple."""
    declaration = Declaration(flags, help, parse, metavar, repeatable)
    return dataclasses.field(default=() if repeatable else default, metadata={"declaration": declaration})


def switch(*flags: str, help: str, default: bool | None = False) -> Any:
    """A field for an option without a value."""
    return dataclasses.field(default=default, metadata={"declaration": Declaration(flags, help, None, None, False)})


def declarations(group: Any) -> dict[str, Declaration]:
    return {field.name: field.metadata["declaration"] for field in dataclasses.fields(group)}


def _parameter(group: Any, name: str, declaration: Declaration, as_list: bool) -> inspect.Parameter:
    default = getattr(group, name)
    annotation: Any = bool
    if declaration.parse is None:
        info = typer.Option(default, *declaration.flags, help=declaration.help, show_default=False)
    else:
        annotation = list[str] if as_list or declaration.repeatable else str
        info = typer.Option(
            None,
            *declaration.flags,
            help=declaration.help + ("" if default in (None, ()) else f" Default: {default}."),
            metavar=declaration.metavar,
            show_default=False,
        )
    info.rich_help_panel = group.__doc__
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=annotation)


def _choices(declaration: Declaration, given: Any, as_list: bool) -> list[Any]:
    """The values that an option stands for: one, or with `as_list` one for each item of its lists."""
    if declaration.parse is None:
        return [given]
    try:
        if as_list:
            return [declaration.parse(item) for text in given for item in split_list(text)]
        return [tuple(map(declaration.parse, given)) if declaration.repeatable else declaration.parse(given)]
    except ValueError as problem:
        raise UsageError(f"{'/'.join(declaration.flags)}: {problem}") from None


def _instances(group: Any, values: dict[str, Any], as_list: bool) -> list[Any]:
    choices = {
        name: _choices(declaration, values[name], as_list)
        for name, declaration in declarations(group).items()
        if values[name] not in (None, [], ())
    }
    return [group(**dict(zip(choices, chosen, strict=True))) for chosen in itertools.product(*choices.values())]


def groups_within(value: Any) -> list[Any]:
    """The groups in a command's argument, or the classes of those in its annotation."""
    if isinstance(value, list):
        return value
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    if not fields or "declaration" in fields[0].metadata:
        return [value]
    return [field.type if isinstance(value, type) else getattr(value, field.name) for field in fields]


def flatten(command: Callable[..., None]) -> Callable[..., None]:
    """The function that Typer sees: one parameter for each field of each group. Others pass through."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Any, bool]] = {}
    plain: list[str] = []
    for name, parameter in inspect.signature(command).parameters.items():
        as_list = get_origin(parameter.annotation) is list
        group = get_args(parameter.annotation)[0] if as_list else parameter.annotation
        if dataclasses.is_dataclass(group):
            groups[name] = group, as_list
            for member in groups_within(group):
                parameters += [_parameter(member, *item, as_list) for item in declarations(member).items()]
        else:
            plain.append(name)
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    def flat(**values: Any) -> None:
        arguments = {name: values[name] for name in plain}
        for name, (group, as_list) in groups.items():
            if (members := groups_within(group)) != [group]:
                arguments[name] = group(*(_instances(member, values, False)[0] for member in members))
            else:
                instances = _instances(group, values, as_list)
                arguments[name] = instances if as_list else instances[0]
        command(**arguments)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    flat.__doc__ = command.__doc__
    return flat
