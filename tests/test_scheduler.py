"""Many replies in one scheduler: each is bit for bit its solo run, whatever is shared, preempted or cancelled."""

import random
from dataclasses import replace

import pytest

from families import all_cases
from noria.engine.drafting import Drafter
from noria.engine.generation import Generation, Request
from noria.engine.prefixes import PrefixTree
from noria.engine.sampling import SamplingOptions
from noria.engine.spilling import SpillingTree
from noria.errors import Cancelled
from noria.files.spill import SpillFolder
from streamed_models import load, slots, write_uneven_model
from test_generation import LOOKUPS, SAMPLINGS
from test_prefixes import check_holders, related
from tiny_generation import Model

WINDOW = 448


class Crowd(Model):
    def __init__(self, path, spill=None, **request):
        super().__init__(path, **{"context": WINDOW, "outputs": 40, "sequences": 6} | request)
        engine, self.scheduler = self.engine, self.engine.scheduler
        if spill:
            folder = SpillFolder(spill, 1 << 22, "model", print)
            self.tree = SpillingTree(engine.pool, engine.slot_pool, engine.runtime, folder)
        else:
            self.tree = PrefixTree(engine.pool, engine.slot_pool)
        self.scheduler.prefixes = self.tree

    def submit(self, request, drafter=None):
        job = Generation(self.engine, self.engine.new_sequence(), self.tokenizer, request, lambda _: None, drafter)
        self.scheduler.submit(job)
        return job

    def check(self):
        sequences = [job.sequence for job in self.scheduler.running]
        check_holders(self.tree, sequences)
        if pool := self.engine.slot_pool:
            holders = len(self.tree.marks) + sum(len(sequence.slots.checkpoints) for sequence in sequences)
            assert sum(pool.holders) == holders


def outcome(job):
    return job.output, job.finish_reason, job.reply.text, job.probabilities


def ask(prompt, count=8, **fields):
    return Request(prompt, SamplingOptions(seed=1), count, ignore_eos=True, logprobs=1, **fields)


@pytest.fixture(scope="module", params=["llama", "streamed", "qwen35", "fwkv", "deepseek4"])
def kind(request, tiny_gguf, tmp_path_factory):
    """A model's path, and the options that it is planned with."""
    if request.param == "streamed":
        path = write_uneven_model(tmp_path_factory.mktemp("streamed") / "model.gguf")
        return path, {"expert_cache": slots(load(path), 12)["expert_cache_bytes"]}
    if request.param == "llama":
        return tiny_gguf("llama", "Q8_0"), {}
    return all_cases()[request.param].write_gguf(tmp_path_factory.mktemp("recurrent")), {}


@pytest.fixture
def dense(tiny_gguf):
    return tiny_gguf("llama", "Q8_0")


@pytest.mark.parametrize("seed", range(3))
def test_each_reply_in_a_crowd_is_its_solo_run(kind, seed, tmp_path):
    rng, (path, options) = random.Random(seed), kind
    crowd = Crowd(path, tmp_path if seed == 2 else None, pool=WINDOW + 128 * seed, rows=[40, 512, 150][seed], **options)
    solo, scheduler, control = Model(path, context=WINDOW), crowd.scheduler, crowd.engine.runtime.control
    texts, jobs = [[]], []
    while len(jobs) < 40 or scheduler.busy:
        while len(jobs) < 40 and (rng.random() < 0.1 or not scheduler.busy):
            if jobs and rng.random() < 0.3:  # a next turn
                texts.append(list(rng.choice(jobs).known))
            sampling = replace(rng.choice(list(SAMPLINGS.values())), seed=len(jobs))
            request = Request(related(rng, texts, 400), sampling, rng.choice([1, 9, 140]), logprobs=2)
            drafter = Drafter(LOOKUPS["unguarded"], print) if rng.random() < 0.3 else None
            jobs.append(crowd.submit(replace(request, priority=rng.choice([0, 0, 0, 1, -1])), drafter))
        if rng.random() < 0.03:
            control.cancel()
            with pytest.raises(Cancelled):
                scheduler.step()
            control.resume()
        scheduler.step()
        crowd.check()
        if scheduler.busy and rng.random() < 0.005:
            (victim := rng.choice(scheduler.running + scheduler.waiting)).finish("cancelled")
            scheduler.drop(victim)
    for job in jobs:
        alone = solo.reply(job.request)[0]
        if job.finish_reason == "cancelled":
            assert job.output == alone.output[: len(job.output)]
        else:
            assert outcome(job) == outcome(alone)
    crowd.check()
    assert scheduler.preemptions and any(job.reused for job in jobs) and any(job.accepted for job in jobs)


def test_prompts_that_arrive_together_compute_what_they_share_once(kind):
    crowd, shared = Crowd(kind[0], rows=128, **kind[1]), random.Random(0).choices(range(256), k=300)
    jobs = [crowd.submit(ask(shared + [number] * 50 * (number % 2), 1)) for number in range(6)]
    crowd.scheduler.run()
    assert sorted(job.reused for job in jobs) == [0, 299, 299, 300, 300, 300]
    assert crowd.scheduler.rows_done == 300 + 2 + 3 * 50


def test_a_restart_resumes_from_the_spill_folder(kind, tmp_path):
    request, runs = ask(random.Random(0).choices(range(256), k=200)), []
    for _ in range(2):
        crowd = Crowd(kind[0], tmp_path, **kind[1])
        runs.append(crowd.submit(request))
        crowd.scheduler.run()
        crowd.tree.close()
    assert outcome(runs[0]) == outcome(runs[1]) and [job.reused for job in runs] == [0, 199]


def test_the_newest_of_the_lowest_priority_is_preempted(dense):
    crowd = Crowd(dense, pool=11 * 64)
    jobs = [crowd.submit(ask([number] * 10, 200, priority=rank)) for number, rank in enumerate([0, 0, 1, 1])]
    while not crowd.scheduler.preemptions:
        crowd.scheduler.step()
    assert crowd.scheduler.waiting == [jobs[1]] and not jobs[1].sequence.pages


def test_a_higher_priority_takes_a_seat_at_once(dense):
    crowd = Crowd(dense, sequences=2)
    jobs = [crowd.submit(ask([number] * 10, 100)) for number in range(3)]
    crowd.scheduler.step()
    urgent = crowd.submit(ask([9] * 10, 2, priority=1))
    crowd.scheduler.step()
    assert len(urgent.output) == 1 and crowd.scheduler.waiting == jobs[1:]


def test_a_long_prompt_holds_up_neither_decoding_nor_a_short_prompt(dense):
    crowd = Crowd(dense, rows=64)
    talking = crowd.submit(ask([1], 100))
    crowd.scheduler.step()
    long, short = crowd.submit(ask([2] * 400)), crowd.submit(ask([3] * 20))
    for _ in range(3):
        crowd.scheduler.step()
    assert (len(talking.output), len(short.output), long.output) == (4, 3, []) and len(long.sequence.tokens) > 150


def test_a_batch_shares_the_reads_of_streamed_experts(tmp_path):
    path, read = write_uneven_model(tmp_path / "model.gguf"), []
    for sequences in (1, 16):
        crowd = Crowd(path, sequences=sequences, expert_cache=slots(load(path), 3)["expert_cache_bytes"])
        for number in range(16):
            crowd.submit(ask([number], 10))
        crowd.scheduler.run()
        read.append(crowd.engine.runtime.stats().bytes_read)
    assert read[1] < read[0] / 3
