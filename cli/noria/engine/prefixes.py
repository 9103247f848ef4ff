"""A tree of the prefixes that have been computed, with one page in each node, for any later request to start from."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from noria.engine.pages import PagedSequence, PagePool, common_prefix, pages_for
from noria.engine.program import PAGE_POSITIONS
from noria.engine.slots import Checkpoint, SlotPool

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Node:
    """Only a whole page has children, and no child's tokens begin another's."""

    parent: "Node | None"
    tokens: Tokens
    start: int  # the position of its first token
    page: int | None = None  # None while it is on disk only; its descendants then are too
    children: list["Node"] = field(default_factory=list)  # in the order of their tokens
    marks: list["Mark"] = field(default_factory=list)

    def nearest(self, tokens: Tokens) -> tuple["Node | None", int]:
        """The child that shares the most with `tokens`, and how much."""
        at = bisect_left(self.children, tokens, key=_tokens_of)
        if at < len(self.children) and self.children[at].tokens == tokens:
            return self.children[at], len(tokens)
        neighbours = ((child, common_prefix(child.tokens, tokens)) for child in self.children[max(at - 1, 0) : at + 1])
        return max(neighbours, key=lambda pair: pair[1], default=(None, 0))

    def add(self, tokens: Tokens) -> "Node":
        insort(self.children, child := Node(self, tokens, self.start + len(self.tokens)), key=_tokens_of)
        return child


@dataclass(eq=False)
class Mark:
    """A checkpoint of recurrent state, on the node that holds its last token."""

    node: Node
    settled: int
    length: int
    slot: int | None = None  # None while it is on disk only


def _tokens_of(node: Node) -> Tokens:
    return node.tokens


def _last_mark(path: list[Node], length: int, in_memory: bool) -> Mark | None:
    marks = (mark for node in path for mark in node.marks if mark.slot is not None or not in_memory)
    return max((mark for mark in marks if mark.settled <= length), key=lambda mark: mark.length, default=None)


class PrefixTree:
    """Holds its pages and slots like any sequence, and gives up the least recently used when their pools run out."""

    def __init__(self, pool: PagePool, slots: SlotPool | None = None) -> None:
        self.pool, self.slots = pool, slots
        self.root = Node(None, (), 0)
        self.nodes: OrderedDict[Node, None] = OrderedDict()  # in memory; oldest first, and each before its parent
        self.marks: OrderedDict[Mark, None] = OrderedDict()
        pool.reclaim = self._free_a_page
        if slots:
            slots.reclaim = self._free_a_slot

    @property
    def idle_pages(self) -> int:
        """Those that no sequence holds. Another thread may ask."""
        pages = [node.page for node in list(self.nodes)]
        return sum(self.pool.holders[page] == 1 for page in pages if page is not None)

    def _match(self, tokens: Sequence[int]) -> tuple[list[Node], int]:
        """The nodes along the longest known prefix of `tokens`, and its length."""
        path, node, length = list[Node](), self.root, 0
        while length < len(tokens) and length == len(path) * PAGE_POSITIONS:
            child, shared = node.nearest(tuple(tokens[length : length + PAGE_POSITIONS]))
            if not child or not shared:
                break
            path.append(node := child)
            length += shared
        return path, length

    def whole_pages_of(self, tokens: Sequence[int]) -> list[int]:
        """The pages in memory that `extend` would share and never copy."""
        path, length = self._match(tokens[:-1])
        if self.slots:
            length = min(mark.length, length) if (mark := _last_mark(path, length, True)) else 0
        return [node.page for node in path[: length // PAGE_POSITIONS] if node.page is not None]

    def extend(self, sequence: PagedSequence, tokens: Sequence[int]) -> None:
        """Bring a sequence that begins `tokens` as far towards their last one as the tree can."""
        path, shared = self._match(tokens[:-1])
        if pages_for(len(tokens)) >= self.pool.capacity:  # no page is left for a copy
            shared -= shared % PAGE_POSITIONS
        mark = _last_mark(path, shared, False)
        length = min(mark.length if mark else 0, shared) if self.slots else shared
        if length <= len(sequence.tokens):
            if sequence.slots:
                sequence.slots.want_checkpoint(shared)
            return
        self._touch(path)
        pages: list[int] = []
        try:
            for node in path[: pages_for(length)]:
                if node.page is None:
                    self._load(node)
                if node.page is None:
                    break
                pages.append(self.pool.share(node.page))
            self._touch(path[: len(pages)])
            length = min(length, len(pages) * PAGE_POSITIONS)
            if mark and mark.slot is None:
                self._load(mark)
            checkpoints = []
            if (mark := _last_mark(path[: len(pages)], length, True)) and mark.slot is not None:
                self._touch([mark])
                checkpoints.append(Checkpoint(mark.slot, mark.settled, min(mark.length, length)))
            if self.slots:
                length = checkpoints[0].length if checkpoints else 0
            if length > len(sequence.tokens):
                sequence.adopt(tokens[:length], pages, checkpoints)
            if sequence.slots:
                sequence.slots.want_checkpoint(shared)
        finally:
            for page in pages:
                self.pool.give_back(page)

    def publish(self, sequence: PagedSequence, whole_pages: bool = False) -> None:
        """Add the sequence's pages and checkpoints, or only its whole pages. It trades those that were known."""
        length = len(sequence.tokens)
        length -= length % PAGE_POSITIONS if whole_pages else 0
        path, node = [], self.root
        for index in range(pages_for(length)):
            tokens = tuple(sequence.tokens[index * PAGE_POSITIONS : (index + 1) * PAGE_POSITIONS])
            path.append(node := self._child(node, tokens))
            own = sequence.pages[index]
            if node.page is None and node.tokens == tokens:
                self._hold(node, self.pool.share(own))
            elif node.page is not None and node.page != own and len(tokens) == PAGE_POSITIONS:
                sequence.pages[index] = self.pool.share(node.page)
                self.pool.give_back(own)
        sequence.own_from = max(sequence.own_from, length)
        self._touch(path)
        if self.slots and sequence.slots and not whole_pages:
            for slot, settled, reach in sequence.slots.checkpoints:
                if settled <= (end := min(reach, length)) and end:
                    self._mark(path[(end - 1) // PAGE_POSITIONS], Checkpoint(slot, settled, end))

    def _child(self, parent: Node, tokens: Tokens) -> Node:
        """One that begins with `tokens`. A new one takes the place of a child that they extend."""
        nearest, shared = parent.nearest(tokens)
        if nearest and shared == len(tokens):
            return nearest
        at = bisect_left(parent.children, tokens, key=_tokens_of)
        child = parent.add(tokens)
        if at and tokens[: len((shorter := parent.children[at - 1]).tokens)] == shorter.tokens:
            child.marks, shorter.marks = shorter.marks, []
            for mark in child.marks:
                mark.node = child
            self._remove(shorter)
        return child

    def _mark(self, node: Node, checkpoint: Checkpoint) -> None:
        assert self.slots
        if not any(mark.settled <= checkpoint.settled and checkpoint.length <= mark.length for mark in node.marks):
            node.marks.append(mark := Mark(node, checkpoint.settled, checkpoint.length))
            self.slots.share(checkpoint.slot)
            self._hold(mark, checkpoint.slot)

    def _hold(self, item: Node | Mark, number: int) -> None:
        if isinstance(item, Node):
            item.page, self.nodes[item] = number, None
        else:
            item.slot, self.marks[item] = number, None

    def _release(self, item: Node | Mark) -> None:
        if isinstance(item, Node) and item.page is not None:
            self.pool.give_back(item.page)
            del self.nodes[item]
            item.page = None
        elif isinstance(item, Mark) and item.slot is not None and self.slots:
            self.slots.give_back(item.slot)
            del self.marks[item]
            item.slot = None

    def _touch(self, path: Sequence[Node | Mark]) -> None:
        for item in reversed(path):
            if isinstance(item, Node) and item.page is not None:
                self.nodes.move_to_end(item)
            elif isinstance(item, Mark) and item.slot is not None:
                self.marks.move_to_end(item)

    def _remove(self, item: Node | Mark) -> None:
        """With all that hangs on it."""
        if isinstance(item, Mark):
            item.node.marks.remove(item)
        elif item.parent:
            item.parent.children.remove(item)
        doomed = [item]
        for each in doomed:
            self._release(each)
            self._unstore(each)
            if isinstance(each, Node):
                doomed += [*each.children, *each.marks]
                each.children, each.marks = [], []

    def _evict(self, item: Node | Mark) -> None:
        while isinstance(item, Node) and (mark := next((m for m in item.marks if m.slot is not None), None)):
            self._evict(mark)
        if self._store(item):
            self._release(item)
        else:
            self._remove(item)

    def _free_a_page(self) -> bool:
        """A sequence that holds a page holds those before it, so the first idle node has no child in memory."""
        idle = next((node for node in self.nodes if node.page is not None and self.pool.holders[node.page] == 1), None)
        if idle:
            self._evict(idle)
        return idle is not None

    def _free_a_slot(self) -> bool:
        assert self.slots
        idle = (mark for mark in self.marks if mark.slot is not None and self.slots.holders[mark.slot] == 1)
        if oldest := next(idle, None) or next(iter(self.marks), None):
            self._evict(oldest)
        return oldest is not None

    # A tree with a disk overrides these.

    def _store(self, item: Node | Mark) -> bool:
        """Whether the item now has a copy on disk."""
        return False

    def _unstore(self, item: Node | Mark) -> None:
        """Remove that copy, if there is one."""

    def _load(self, item: Node | Mark) -> None:
        """Try to bring the item back into memory."""

    def close(self) -> None:
        """Keep what can be kept for the next process."""
