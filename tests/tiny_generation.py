"""Replies from a tiny model, without the command line."""

from noria.engine.generation import Generation
from noria.engine.loading import Engine, draw_up
from noria.engine.plan import PlanRequest
from noria.engine.runtime import Settings
from noria.files.gguf_reader import ModelFile
from noria.text.tokenizer import Tokenizer

CONTEXT = 160


class Model:
    def __init__(self, path, num_layers=None, passes=None, **request):
        file = ModelFile.open(path)
        request = PlanRequest(**{"context": CONTEXT, "outputs": 32} | request)
        self.engine = Engine(draw_up(file, request, Settings(), "cpu", num_layers, print, passes=passes))
        self.tokenizer = Tokenizer.from_metadata(file.metadata)
        self.sequence = self.engine.new_sequence()

    def reply(self, request, drafter=None, cold=True):
        """The generation, and all that a user or a later turn could see of it."""
        if cold:
            self.sequence.roll_back(0)
        pieces = []
        job = Generation(self.engine, self.sequence, self.tokenizer, request, pieces.extend, drafter)
        self.engine.scheduler.run(job)
        state = list(self.sequence.tokens), len(self.sequence.pages)
        return job, (job.output, job.finish_reason, pieces, job.probabilities, job.reused, state)
