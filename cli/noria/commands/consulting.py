"""--context and /context: gives each question its share of the files, and tells the user what that was."""

import os
from collections.abc import Mapping, Sequence

from noria.commands.console import Console
from noria.errors import NoriaError
from noria.retrieval.briefing import Briefing, from_files
from noria.retrieval.library import Library
from noria.text.tokenizer import Tokenizer

DEFAULT_TOKENS = 8192  # of excerpts; a window of a million would take hours to fill for each question
SHOWN_FILES = 24


class Consultant:
    def __init__(self, paths: Sequence[str], limit: int | None, console: Console) -> None:
        for path in paths:
            os.stat(path)  # before a model is loaded for nothing
        self.library, self._limit, self._console = Library(paths, console), limit, console

    def brief(self, questions: Mapping[str, float], tokenizer: Tokenizer, room: int, spared: int = 0) -> Briefing:
        """Whole files may take all the room. Excerpts leave `spared` tokens of it to the chat's earlier turns."""
        limit = min(room - spared, self._limit or DEFAULT_TOKENS)
        briefing = from_files(self.library, questions, tokenizer, min(room, self._limit or room), limit)
        if not briefing.passages:
            raise NoriaError(f"no passage of the files fits in {max(limit, 0)} tokens; raise -c or --context-tokens")
        if not briefing.has_match:
            self._console.notice("nothing in the files matches the question, so the model sees only their beginning")
        self._show(briefing)
        return briefing

    def _show(self, briefing: Briefing) -> None:
        ranges: dict[str, list[str]] = {}
        for passage in briefing.passages:
            ranges.setdefault(passage.name, []).append(f"{passage.first_line}-{passage.last_line}")
        lines = [f"  {name}:{','.join(spans)}" for name, spans in ranges.items()]
        if briefing.is_whole and len(lines) > SHOWN_FILES:
            lines[SHOWN_FILES:] = [f"  and {len(lines) - SHOWN_FILES} more"]
        heading = "the model sees these files whole:" if briefing.is_whole else "the model sees only these lines:"
        self._console.status("\n".join([heading, *lines]))
