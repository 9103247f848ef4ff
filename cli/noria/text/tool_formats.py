"""How each family of chat templates writes tool calls. One description serves to read them and to enforce them."""

from dataclasses import dataclass
from enum import Enum


class Arguments(Enum):
    JSON = "a JSON object after the name"
    WRAPPED = "one JSON object that holds the name and the arguments"
    TAGGED = "each between tags, with strings as they are"
    BRACED = "like JSON, with bare keys and a token for the quotes"


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opening`, then each as in `call` with `separator` between them, then `closing`."""

    name: str
    signs: tuple[str, ...]  # a template that has all of these uses the format
    triggers: tuple[str, ...]  # the reply's calls begin at the first of these
    call: str  # with NAME and ARGUMENTS, and perhaps INDEX
    arguments: Arguments = Arguments.JSON
    opening: str = ""
    separator: str | None = ""  # None if a turn holds one call only
    closing: str = ""
    head: str = ""  # a pattern for what precedes the arguments, where models stray from `call`
    pair: str = ""  # a tagged string, with KEY and VALUE
    typed_pair: str = ""  # any other tagged value, where that is written differently
    leads: bool = False  # the triggers count only at the start of the reply

    @property
    def tags(self) -> str:
        """Holds the name of every special token that the calls use."""
        quotes = BRACED_QUOTE if self.arguments is Arguments.BRACED else ""
        stray = self.head.replace("\\", "")
        return " ".join((*self.triggers, self.call, self.opening, self.closing, self.pair, stray, quotes))


BRACED_QUOTE = '<|"|>'
_WRAPPED = '{"name": "NAME", "arguments": ARGUMENTS}'
_DSML_PAIR = '<｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>\n'


def _dsml(name: str, section: str) -> ToolFormat:
    return ToolFormat(
        name,
        ("｜DSML｜", f"{section}>"),
        (f"<｜DSML｜{section}>",),
        '<｜DSML｜invoke name="NAME">\nARGUMENTS</｜DSML｜invoke>\n',
        Arguments.TAGGED,
        opening=f"<｜DSML｜{section}>\n",
        closing=f"</｜DSML｜{section}>",
        pair=_DSML_PAIR,
        typed_pair=_DSML_PAIR.replace("true", "false"),
    )


def _deepseek(name: str, sign: str, call: str) -> ToolFormat:
    begin, end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return ToolFormat(name, (begin, sign), (begin,), call, opening=begin, closing=end)


def _glm(name: str, sign: str, gap: str) -> ToolFormat:
    pair = f"<arg_key>KEY</arg_key>{gap}<arg_value>VALUE</arg_value>{gap}"
    call = f"<tool_call>NAME{gap}ARGUMENTS</tool_call>"
    return ToolFormat(name, (sign,), ("<tool_call>",), call, Arguments.TAGGED, separator=gap, pair=pair)


def _listed(name: str, tag: str, *stray_tags: str) -> ToolFormat:
    return ToolFormat(name, (tag,), (tag, *stray_tags), _WRAPPED, Arguments.WRAPPED, f"{tag}[", ", ", "]")


# The first that fits a template is taken.
FORMATS = (
    ToolFormat(
        "Qwen 3.5",
        ("<tool_call>", "<function=", "<parameter="),
        ("<tool_call>",),
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        Arguments.TAGGED,
        separator="\n",
        pair="<parameter=KEY>\nVALUE\n</parameter>\n",
    ),
    _glm("GLM 4.7", "</arg_key><arg_value>", ""),
    _glm("GLM 4.5", "<arg_key>", "\n"),
    ToolFormat(
        "Hermes",
        ("<tool_call>",),
        ("<tool_call>",),
        f"<tool_call>\n{_WRAPPED}\n</tool_call>",
        Arguments.WRAPPED,
        separator="\n",
    ),
    ToolFormat(
        "gpt-oss",
        ("<|channel|>commentary", "<|call|>"),
        ("<|channel|>commentary to=", "<|channel|>analysis to=", " to=functions."),
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        separator=None,
        head=r"(?:<\|channel\|>\w+)? ?to=(?:functions\.)?(?P<name>[\w.-]+)[^{]{0,80}?<\|message\|>",
    ),
    _dsml("DeepSeek V3.2", "function_calls"),
    _dsml("DeepSeek V4", "tool_calls"),
    _deepseek("DeepSeek V3", "```json", "function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```"),
    _deepseek("DeepSeek V3.1", "<｜tool▁sep｜>", "NAME<｜tool▁sep｜>ARGUMENTS"),
    ToolFormat(
        "Kimi K2",
        ("<|tool_calls_section_begin|>",),
        ("<|tool_calls_section_begin|>",),
        "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    ToolFormat(
        "Gemma 4", ("<|tool_call>",), ("<|tool_call>",), "<|tool_call>call:NAMEARGUMENTS<tool_call|>", Arguments.BRACED
    ),
    _listed("Granite 3", "<|tool_call|>", "<tool_call>"),  # Granite 3.1 writes the second
    ToolFormat(
        "Mistral 3",
        ("[TOOL_CALLS]", "[ARGS]"),
        ("[TOOL_CALLS]",),
        "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
        head=r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*",
    ),
    _listed("Mistral Nemo", "[TOOL_CALLS]"),
    ToolFormat(
        "Llama 3",
        ("<|start_header_id|>", '"parameters"'),
        ("{",),
        '{"name": "NAME", "parameters": ARGUMENTS}',
        Arguments.WRAPPED,
        separator=None,
        leads=True,
    ),
)


def find_format(template: str) -> ToolFormat | None:
    return next((each for each in FORMATS if all(sign in template for sign in each.signs)), None)
