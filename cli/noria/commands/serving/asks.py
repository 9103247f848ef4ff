"""The fields of a request, as the server's bodies and the lines of a batch give them."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, ValidationError
from pydantic_core import from_json

from noria.errors import NoriaError

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_TOOLS = 512
MAX_TOP_LOGPROBS = 256

# Fields that would change the result, with the values at which they do not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "functions", "function_call", "web_search_options", "lora", "samplers"), ([],)),
    **dict.fromkeys(("suffix", "grammar", "guided_regex", "guided_grammar", "guided_json", "guided_choice"), ("",)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "min_tokens"), (0,)),
    **dict.fromkeys(("best_of", "typical_p"), (1,)),
    "modalities": (["text"],),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "stop_token_ids": ([],),
}
HARMLESS = frozenset(
    {"model", "user", "store", "metadata", "service_tier", "prediction", "safety_identifier", "prompt_cache_key"}
    | {"cache_prompt", "id", "custom_id", *_UNSUPPORTED}
)

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_Token = Annotated[StrictInt, Field(ge=0)]
_Count = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class BadRequest(NoriaError):
    def __init__(self, field: str | None, cause: str) -> None:
        super().__init__(f"{field}: {cause}" if field else cause)
        self.field = field


class Part(BaseModel):
    type: Literal["text"]
    text: str


class CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class Call(BaseModel):
    id: str | None = None
    function: CalledFunction


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] | str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class Function(BaseModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class NamedSchema(BaseModel):
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp's form


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class SamplingFields(BaseModel):
    """Their names and ranges are those of `SamplingOptions`."""

    temperature: float | None = Field(None, validation_alias=AliasChoices("temperature", "temp"))
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = Field(None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"))
    repeat_last_n: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    no_repeat_ngram: int | None = None
    logit_bias: dict[int, Annotated[float, Field(allow_inf_nan=False)]] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)


class Ask(SamplingFields):
    model_config = ConfigDict(extra="allow")

    messages: list[Message] | None = Field(None, min_length=1)
    prompt: str | list[_Token] | list[str] | list[list[_Token]] | None = None
    max_completion_tokens: int | None = Field(None, ge=-1)
    max_tokens: int | None = Field(None, ge=-1, validation_alias=AliasChoices("max_tokens", "n_predict"))
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS)] | _Stop | None = None
    ignore_eos: bool | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: bool | _Count | None = None
    top_logprobs: _Count | None = None
    priority: int = 0
    pld: bool | None = None
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Tool | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False

    @property
    def unknown_fields(self) -> list[str]:
        return [name for name in self.model_extra or () if name not in HARMLESS]


def read_object(data: bytes) -> dict[str, Any]:
    try:
        value = from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
    except UnicodeDecodeError as problem:
        raise BadRequest(None, f"not valid UTF-8 at byte {problem.start}") from None
    except ValueError as problem:
        raise BadRequest(None, f"not valid JSON: {problem}".replace(" at line 1 column ", " at column ")) from None
    if not isinstance(value, dict):
        raise BadRequest(None, "expected a JSON object")
    return value


def _path(location: tuple[int | str, ...]) -> str:
    """Without the names that Pydantic gives to the members of a union."""
    named = (part for part in location if part not in ("str", "int", "bool", "Tool"))
    kept = (part for part in named if isinstance(part, int) or part.isidentifier())
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in kept)[1:]


def read_ask(fields: dict[str, Any]) -> Ask:
    """A field that is null counts as absent."""
    fields = {name: value for name, value in fields.items() if value is not None}
    for name, neutral in _UNSUPPORTED.items():
        if name in fields and fields[name] not in neutral:
            raise BadRequest(name, "this field is not supported")
    try:
        return Ask.model_validate(fields)
    except ValidationError as problem:
        errors = problem.errors(include_url=False, include_input=False)
        first = max((e for e in errors if e["loc"][0] == errors[0]["loc"][0]), key=lambda error: len(error["loc"]))
        raise BadRequest(_path(first["loc"]), first["msg"][0].lower() + first["msg"][1:]) from None
