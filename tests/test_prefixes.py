"""The page pool and the prefix tree against a plain model of them. A page's bytes are the prefixes that wrote them."""

import random
import stat
from array import array
from collections import Counter

import pytest

from noria.engine.pages import PagedSequence, PagePool, PoolFull, common_prefix
from noria.engine.prefixes import PrefixTree
from noria.engine.program import PAGE_POSITIONS
from noria.engine.spilling import SpillingTree
from noria.errors import NoriaError
from noria.files.spill import SpillFolder

FILE_BYTES = 1000  # about, with the header


def marks_of(tokens):
    """One number for each position, which depends on every token up to it."""
    marks = [0]
    for token in tokens:
        marks.append(hash((marks[-1], token)))
    return marks[1:]


class Memory:
    page_bytes = 8 * PAGE_POSITIONS

    def __init__(self, capacity, folder=None, limit=1 << 30, identity="model"):
        self.pages, self.notices, self.copies = {}, [], 0
        self.pool = PagePool(capacity, self.copy)
        if folder:
            self.tree = SpillingTree(self.pool, None, self, SpillFolder(folder, limit, identity, self.notices.append))
        else:
            self.tree = PrefixTree(self.pool)

    def read_page(self, page):
        return self.pages[page].tobytes()

    def write_page(self, page, data):
        self.pages[page] = array("q", bytes(data))

    def copy(self, source, target):
        self.copies += 1
        self.write_page(target, self.read_page(source))

    def append(self, sequence, tokens):
        span = sequence.prepare(tokens, 0)
        for at, mark in list(enumerate(marks_of([*sequence.tokens, *tokens])))[span.position :]:
            page = self.pages.setdefault(span.pages[at // PAGE_POSITIONS], array("q", bytes(self.page_bytes)))
            page[at % PAGE_POSITIONS] = mark
        sequence.commit(span)

    def check(self, sequence):
        held = [mark for page in sequence.pages for mark in self.pages.get(page, ())]
        assert held[: len(sequence.tokens)] == marks_of(sequence.tokens)

    def serve(self, tokens):
        """A whole request. Returns how many tokens it reused."""
        self.tree.extend(sequence := PagedSequence(self.pool), tokens)
        reused = len(sequence.tokens)
        self.append(sequence, tokens[reused:])
        self.check(sequence)
        self.tree.publish(sequence)
        sequence.roll_back(0)
        return reused


def check_holders(tree, sequences):
    """Each count is the number of holders that there really are, and every page in the tree can be reached."""
    reachable = [tree.root]
    for node in reachable:
        assert node.page is not None or node is tree.root or all(child.page is None for child in node.children)
        reachable += node.children
    assert {node for node in reachable if node.page is not None} == set(tree.nodes)
    pages = Counter([node.page for node in tree.nodes] + [page for each in sequences for page in each.pages])
    assert pages == {page: count for page, count in enumerate(tree.pool.holders) if count}
    assert tree.pool.held == len(pages)


def related(rng, texts, longest):
    start = rng.choice(texts)[: rng.choice([0, 1, 63, 64, 65, 128, rng.randrange(longest)])]
    texts.append(text := [*start, *rng.choices(range(3), k=rng.choice([1, 2, 30, 64, 150]))][:longest])
    return text


@pytest.mark.parametrize("seed", range(5))
def test_the_longest_prefix_of_any_earlier_request_is_reused(seed):
    rng, memory, texts = random.Random(seed), Memory(1000), [[]]
    for _ in range(120):
        text = related(rng, texts, 400)
        assert memory.serve(text) == max(common_prefix(text[:-1], earlier) for earlier in texts[:-1])
    check_holders(memory.tree, [])


@pytest.mark.parametrize("seed", range(24))
def test_no_sequence_sees_anothers_writes_and_no_page_is_lost(seed, tmp_path):
    rng, limit = random.Random(seed), [0, 8, 30][seed % 3] * FILE_BYTES
    memory = Memory(rng.choice([5, 9, 20]), tmp_path if limit else None, limit)
    texts, live = [[]], {}
    for _ in range(400):
        if len(live) < 4 and rng.random() < 0.4:
            live[PagedSequence(memory.pool)] = related(rng, texts, 300)
        if not live:
            continue
        sequence, text = rng.choice(list(live.items()))
        action, done = rng.choice(["extend", "append", "append", "publish", "back", "end"]), len(sequence.tokens)
        if action == "extend":
            memory.tree.extend(sequence, text)
            assert sequence.tokens == text[: len(sequence.tokens)]
        elif action == "append" and done < len(text):
            try:
                memory.append(sequence, text[done : done + rng.choice([1, 7, 100])])
            except PoolFull:
                assert memory.pool.held == memory.pool.capacity and not memory.tree.idle_pages
        elif action == "back":
            sequence.roll_back(rng.randint(0, done))
            live[sequence] = [*sequence.tokens, *rng.choices(range(3), k=40)][:300]
        elif action != "append":
            memory.tree.publish(sequence, whole_pages=rng.random() < 0.3)
            if action == "end":
                sequence.roll_back(0)
                del live[sequence]
        for each in live:
            memory.check(each)
        check_holders(memory.tree, live)
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= limit


def test_forks_share_whole_pages_and_copy_only_the_last():
    memory, prompt = Memory(20), [1] * 150
    memory.append(first := PagedSequence(memory.pool), prompt)
    memory.tree.publish(first)
    forks = [PagedSequence(memory.pool) for _ in range(3)]
    for number, fork in enumerate(forks):
        memory.tree.extend(fork, prompt)
        memory.append(fork, [1, number])
    memory.append(first, [9, 9])
    assert (memory.copies, memory.pool.held) == (3, 3 + 3)
    for sequence in (first, *forks):
        memory.check(sequence)


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    memory, texts = Memory(7), [[number] * 192 for number in range(3)]
    assert [memory.serve(texts[index]) for index in (0, 1, 0, 2, 0, 1)] == [0, 0, 191, 0, 191, 0]
    memory = Memory(5)
    assert [memory.serve(texts[index]) for index in (0, 1, 0)] == [0, 0, 128]


def test_a_prompt_that_fills_the_pool_still_runs():
    memory = Memory(2)
    assert [memory.serve([1] * 100), memory.serve([1] * 90 + [2] * 38)] == [0, 64]


def test_a_cache_that_is_ample_commits_no_more_pages():
    memory = Memory(100)
    memory.pool.ample = 4
    for number in range(20):
        memory.serve([number] * 128)
    assert len(memory.pool.holders) == 4


TEXTS = [[number] * 200 for number in range(4)]


def test_spilled_prefixes_come_back_and_survive_a_restart(tmp_path):
    memory = Memory(5, folder := tmp_path / "spill")
    assert [memory.serve(text) for text in TEXTS * 2] == [0] * 4 + [199] * 4
    with pytest.raises(NoriaError, match="another process"):
        Memory(5, folder)
    memory.serve([7] * 70)
    memory.tree.close()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    again = Memory(5, folder)
    assert [again.serve(text) for text in (*TEXTS, [7] * 80, [*TEXTS[0][:100], 5])] == [199] * 4 + [70, 100]


def test_what_a_killed_process_had_spilled_is_usable(tmp_path):
    memory = Memory(7, tmp_path)
    memory.serve(TEXTS[0])
    memory.serve(TEXTS[1])  # takes just the last page of the first
    memory.tree.folder.close()
    assert Memory(7, tmp_path).serve(TEXTS[0]) == 199


def test_a_smaller_limit_keeps_the_most_recent(tmp_path):
    memory = Memory(20, tmp_path)
    for text in TEXTS:
        memory.serve(text)
    memory.tree.close()
    again = Memory(20, tmp_path, limit=3 * FILE_BYTES)
    assert [again.serve(text) for text in TEXTS[::-3]] == [199, 0]


@pytest.mark.parametrize("damage", [lambda d: d[:-1], lambda d: d[:-9] + b"\xff" * 9, lambda d: b"", lambda d: d[:30]])
@pytest.mark.parametrize("victim", range(4))
def test_a_damaged_file_costs_only_its_own_page_and_the_later_ones(tmp_path, damage, victim):
    memory = Memory(5, tmp_path)
    memory.serve(TEXTS[0])
    memory.tree.close()
    path = next(tmp_path.glob(list(memory.tree.stored.values())[-1 - victim].key + ".*"))
    path.write_bytes(damage(path.read_bytes()))
    again = Memory(5, tmp_path)
    assert [again.serve(TEXTS[0]), again.serve(TEXTS[0])] == [victim * PAGE_POSITIONS, 199]


def test_another_models_files_are_unused_and_make_way_but_strangers_stay(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for identity in ("one", "other", "third"):
        memory = Memory(5, tmp_path, 10 * FILE_BYTES, identity)
        assert memory.serve(TEXTS[0]) == 0
        memory.tree.close()
    assert Memory(5, tmp_path, identity="third").serve(TEXTS[0]) == 199
    assert notes.read_text() == "mine" and len(list(tmp_path.iterdir())) < 13


def test_a_folder_that_cannot_be_written_is_told_of_once(tmp_path):
    memory = Memory(5, folder := tmp_path / "gone")
    folder.rmdir()
    assert [memory.serve(text) for text in TEXTS] == [0] * 4
    assert len(memory.notices) == 1
