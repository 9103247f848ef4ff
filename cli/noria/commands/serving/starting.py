"""Loads a model for many requests, from the options that `noria batch` and `noria serve` share."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from noria.commands.console import Console
from noria.commands.options import ContextOptions, MachineOptions, ModelOptions, StreamingOptions, VocabularyOptions
from noria.commands.run_options import (
    DraftOptions,
    LengthOptions,
    PromptOptions,
    ReasoningOptions,
    SamplerOptions,
    SchemaOptions,
)
from noria.commands.serving.options import SharingOptions
from noria.errors import UsageError

if TYPE_CHECKING:
    from noria.commands.serving.intake import Intake
    from noria.engine.loading import Engine
    from noria.engine.prefixes import PrefixTree

DEFAULT_SPILL_BYTES = 8 << 30
GC_THRESHOLD = 2000


@dataclass
class ServiceOptions:
    model: ModelOptions
    vocabulary: VocabularyOptions
    sharing: SharingOptions
    prompting: PromptOptions
    reasoning: ReasoningOptions
    length: LengthOptions
    window: ContextOptions
    sampler: SamplerOptions
    machine: MachineOptions
    streaming: StreamingOptions
    drafts: DraftOptions
    schemas: SchemaOptions


def _prefix_tree(engine: "Engine", sharing: SharingOptions, console: Console) -> "PrefixTree":
    from noria.engine.prefixes import PrefixTree

    if sharing.spill is None:
        return PrefixTree(engine.pool, engine.slot_pool)
    from noria.engine.snapshots import Snapshots
    from noria.engine.spilling import SpillingTree
    from noria.files.spill import SpillFolder

    limit = DEFAULT_SPILL_BYTES if sharing.spill_size is None else sharing.spill_size
    folder = SpillFolder(Path(sharing.spill), limit, json.dumps(Snapshots(engine, console).identity), console.notice)
    return SpillingTree(engine.pool, engine.slot_pool, engine.runtime, folder)


@contextmanager
def started(options: ServiceOptions, console: Console) -> "Iterator[Intake]":
    from noria.commands import opening
    from noria.commands.preparing import Setup, check_reasoning, lookup_options, system_message
    from noria.commands.serving.intake import Intake
    from noria.engine.drafting import LookupOptions
    from noria.engine.sampling import SamplingOptions
    from noria.engine.service import Service

    sharing, lookup = options.sharing, lookup_options(options.drafts)
    if sharing.spill is None and sharing.spill_size is not None:
        raise UsageError("--spill-size needs --spill")
    check_reasoning(options.prompting, options.reasoning)
    system, schema = system_message(options.model, options.prompting), options.schemas.read()
    file = opening.open_file(options.model, console)
    sampling = SamplingOptions.resolve(file.metadata, **vars(options.sampler))
    setup = Setup(file, options.vocabulary, options.prompting, options.reasoning, console)
    blueprint = opening.plan(
        file,
        options.machine,
        options.streaming,
        console,
        context=options.window.context,
        outputs=sharing.parallel + (lookup or LookupOptions()).longest_draft,
        draft_passes=options.drafts.draft_passes,
        sequences=sharing.parallel,
        pool=sharing.pool,
    )
    engine, (prompter, _) = opening.load(blueprint, console, lambda: setup.prepare(blueprint, system, None))
    service = Service(engine, prompter.tokenizer, prefixes := _prefix_tree(engine, sharing, console))
    # Start-up put off collecting cycles, which over many requests would add up.
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    yield Intake(service, prompter, console.notice, system, sampling, options.length, lookup, schema)
    if sharing.spill is not None:
        console.status(f"spilling the cached prefixes to {sharing.spill}")
    prefixes.close()
