"""`noria` without a command: one reply, or a chat."""

import os

from noria import __version__
from noria.commands.console import Console
from noria.commands.inputs import STDIN, read_text
from noria.commands.options import (
    BudgetOptions,
    ContextOptions,
    JsonOptions,
    MachineOptions,
    ModelOptions,
    ProfileOptions,
    ReportOptions,
    StreamingOptions,
    TextOptions,
    VocabularyOptions,
)
from noria.commands.run_options import (
    ChatOptions,
    DraftOptions,
    LengthOptions,
    ProbabilityOptions,
    PromptOptions,
    ReasoningOptions,
    ReplyOptions,
    RetrievalOptions,
    SamplerOptions,
    SchemaOptions,
    StateOptions,
)
from noria.errors import Cancelled, NoriaError, UsageError


def run(
    model: ModelOptions,
    vocabulary: VocabularyOptions,
    text: TextOptions,
    chatting: ChatOptions,
    prompting: PromptOptions,
    reasoning: ReasoningOptions,
    length: LengthOptions,
    window: ContextOptions,
    rolling: BudgetOptions,
    sampler: SamplerOptions,
    machine: MachineOptions,
    streaming: StreamingOptions,
    drafts: DraftOptions,
    retrieval: RetrievalOptions,
    state: StateOptions,
    output: JsonOptions,
    schemas: SchemaOptions,
    probabilities: ProbabilityOptions,
    replies: ReplyOptions,
    report: ReportOptions,
    profile: ProfileOptions,
) -> None:
    """Answer a prompt from -p, -f or a pipe, or chat if there is none.

    With no model named, SmolLM2-360M-Instruct is downloaded once and used.
    """
    console = Console(report.quiet, report.verbose)
    if replies.version:
        console.print(f"noria {__version__}")
        return

    from noria.commands import opening
    from noria.commands.preparing import Setup, check_reasoning, lookup_options, system_message
    from noria.engine.sampling import SamplingOptions

    check_reasoning(prompting, reasoning)
    has_text = text.prompt is not None or text.file is not None
    chats = chatting.interactive or (not has_text and os.isatty(0))
    prompt_is_piped = text.file == STDIN or not (has_text or chats)
    if prompt_is_piped + [prompting.system_file, prompting.template_file, schemas.schema_file].count(STDIN) > 1:
        raise UsageError("the standard input can give only one of the prompt, -jf, -sysf and --chat-template-file")
    message = text.read(read_text) if has_text or not chats else None
    if message == "" and not has_text:
        raise UsageError("the standard input is empty; give a prompt with -p or -f, or chat with -i")
    if message == "" and text.file is not None:
        raise NoriaError(f"the prompt from -f {text.file} is empty")
    system, schema = system_message(model, prompting), schemas.read()
    lookup, consultant = lookup_options(drafts), None
    if retrieval.paths:
        from noria.commands.consulting import Consultant

        consultant = Consultant(retrieval.paths, retrieval.passage_tokens, console)
    file = opening.open_file(model, console)
    sampling = SamplingOptions.resolve(file.metadata, **vars(sampler))
    setup = Setup(file, vocabulary, prompting, reasoning, console)
    outputs = lookup.longest_draft + 1 if lookup else 1
    blueprint = opening.plan(
        file,
        machine,
        streaming,
        console,
        context=window.context,
        outputs=outputs,
        **vars(rolling),
        revisits=chats or state.prompt_cache is not None,
        profile=profile.profile,
        draft_passes=drafts.draft_passes,
    )
    engine, (prompter, prompt) = opening.load(
        blueprint, console, lambda: setup.prepare(blueprint, system, None if chats else message)
    )

    from noria.commands.session import Session

    session = Session(
        engine,
        prompter,
        console,
        sampling=sampling,
        length=length,
        lookup=lookup,
        schema=schema,
        prompt_cache=state.prompt_cache,
        writes_cache=not state.read_only,
        as_json=output.json or probabilities.logprobs is not None,
        logprobs=probabilities.logprobs,
        streams=not replies.no_stream,
        keep=rolling.keep,
    )
    session.keep_head(system)
    if chats:
        from noria.commands.chat.dialogue import Dialogue
        from noria.commands.chat.loop import Chat
        from noria.commands.chat.memory import Memory

        memory = Memory(session, consultant, retrieval.passage_tokens)
        Chat(Dialogue(session, system, state.reset, memory), chatting.single_turn).run(message)
        return
    sources = None
    if consultant and message is not None:
        from noria.engine.conversation import PASSAGES, Conversation

        room = prompter.visible - session.reply_room - len(prompt)
        briefing = consultant.brief({message: 1}, prompter.tokenizer, room)
        asked = {"role": "user", "content": message, PASSAGES: briefing.text}
        prompt, sources = prompter.encode(Conversation(system, [[asked]]).messages()), briefing.sources
    if session.reply(prompt, sources=sources).finish_reason == "cancelled":
        raise Cancelled("cancelled")
    session.update_prompt_cache()
