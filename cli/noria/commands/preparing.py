"""The text side of start-up, which runs while the weights load."""

from typing import TYPE_CHECKING

from noria.commands import opening
from noria.commands.console import Console
from noria.commands.inputs import read_text
from noria.commands.options import ModelOptions, VocabularyOptions
from noria.commands.run_options import DraftOptions, PromptOptions, ReasoningOptions
from noria.engine.loading import Blueprint
from noria.errors import UsageError
from noria.files.gguf_reader import ModelFile
from noria.files.locate import DEFAULT_MODELS_SYSTEM_MESSAGE
from noria.text.sandbox import SandboxedTemplate

if TYPE_CHECKING:
    from noria.engine.conversation import Prompter
    from noria.engine.drafting import LookupOptions


def lookup_options(drafts: DraftOptions) -> "LookupOptions | None":
    if drafts == DraftOptions():
        return None
    from noria.engine.drafting import LookupOptions

    given = {name: value for name, value in vars(drafts).items() if value is not None and name != "pld"}
    return LookupOptions(guard=not given.pop("no_guard"), **given)


def system_message(model: ModelOptions, prompting: PromptOptions) -> str | None:
    system = prompting.system if prompting.system_file is None else read_text(prompting.system_file)
    is_default_chat = model.model is None and model.repo is None and not (prompting.raw or prompting.template_file)
    return DEFAULT_MODELS_SYSTEM_MESSAGE if system is None and is_default_chat else system


def check_reasoning(prompting: PromptOptions, reasoning: ReasoningOptions) -> None:
    if prompting.raw and reasoning.reasoning != "auto":
        raise UsageError("--reasoning works through the chat template, so it cannot go with --raw")


class Setup:
    def __init__(
        self,
        file: ModelFile,
        vocabulary: VocabularyOptions,
        prompting: PromptOptions,
        reasoning: ReasoningOptions,
        console: Console,
    ) -> None:
        self._file, self._vocabulary, self._console = file, vocabulary, console
        self._variables, self._reasoning = prompting.template_variables, reasoning.reasoning
        source: str | None = None
        if prompting.template_file is not None:
            source = read_text(prompting.template_file)
        elif not prompting.raw:
            source = file.metadata.optional("tokenizer.chat_template", str, None)
            if source is None:
                console.notice("the model has no chat template, so it continues the text, as with --raw")
        self._sandbox = None if source is None else SandboxedTemplate(source)

    def prepare(self, blueprint: Blueprint, system: str | None, message: str | None) -> tuple["Prompter", list[int]]:
        """The prompter, and the checked prompt for `message` if there is one."""
        from noria.engine.conversation import Conversation, Prompter
        from noria.engine.generation import check_prompt
        from noria.text.template import ChatTemplate

        tokenizer, template = opening.build_tokenizer(self._file, self._vocabulary, self._console), None
        if self._sandbox is not None:
            template = ChatTemplate(self._sandbox, tokenizer, self._variables, self._reasoning, self._console.notice)
        window = blueprint.plan.window
        prompter = Prompter(tokenizer, template, blueprint.plan.context, budget=window.budget if window else None)
        prompter.refuse_huge((system or "") + (message or ""))
        if message is None:
            return prompter, []
        prompt = prompter.encode(Conversation(system, [[{"role": "user", "content": message}]]).messages())
        check_prompt(prompt, blueprint.plan.context, blueprint.program.n_logits)
        return prompter, prompt
