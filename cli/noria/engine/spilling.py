"""A prefix tree whose cold end lies on disk, where it outlives the process."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from noria.engine.pages import PagePool, PoolFull
from noria.engine.prefixes import Mark, Node, PrefixTree
from noria.engine.runtime import Runtime
from noria.engine.slots import SlotPool
from noria.files.spill import Place, SpillFolder


def _lineage(item: Node | Mark) -> list[Node | Mark]:
    """From the first page down to the item."""
    line: list[Node | Mark] = [item] if isinstance(item, Mark) else []
    node = item.node if isinstance(item, Mark) else item
    while node.parent:
        line.append(node)
        node = node.parent
    return line[::-1]


class SpillingTree(PrefixTree):
    """A page is written after those before it, so whatever a killed process leaves behind can be used."""

    def __init__(self, pool: PagePool, slots: SlotPool | None, runtime: Runtime, folder: SpillFolder) -> None:
        super().__init__(pool, slots)
        self._runtime, self.folder = runtime, folder
        self.stored: OrderedDict[Node | Mark, Place] = OrderedDict()  # oldest first, and each page before its parent
        self._recover()
        self._make_room(0, [])

    def _recover(self) -> None:
        ages = {place: age for age, place in enumerate(self.folder.places())}
        below: dict[str, list[Place]] = defaultdict(list)
        for place in sorted(ages, key=lambda place: (place.settled is not None, -len(place.tokens))):
            below[place.parent].append(place)
        found: dict[Node | Mark, Place] = {}
        parents = [(self.root, self.folder.root_key)]
        for parent, key in parents:
            for place in below[key]:
                node, shared = parent.nearest(place.tokens)
                if place.settled is None and shared < len(place.tokens):
                    found[child := parent.add(place.tokens)] = place
                    parents.append((child, place.key))
                elif place.settled is not None and node and shared == len(place.tokens):
                    node.marks.append(mark := Mark(node, place.settled, node.start + shared))
                    found[mark] = place
        newest = {item: (ages[place], 0) for item, place in found.items()}
        for node, _ in reversed(parents[1:]):  # a page is as recent as anything that needs it
            family: list[Node | Mark] = [node, *node.children, *node.marks]
            age, height = max(newest[item] for item in family)
            newest[node] = age, height + 1
        for item in sorted(found, key=newest.__getitem__):
            self.stored[item] = found[item]
            self.folder.claim(found[item])

    def _place(self, item: Node | Mark) -> Place:
        node = item.node if isinstance(item, Mark) else item
        assert node.parent
        parent = self.folder.root_key if node.parent is self.root else self.stored[node.parent].key
        if isinstance(item, Mark):
            return Place(parent, node.tokens[: item.length - node.start], item.settled)
        return Place(parent, node.tokens)

    def _size(self, item: Node | Mark) -> int:
        return self._runtime.page_bytes if isinstance(item, Node) else self._runtime.slot_bytes

    def _make_room(self, size: int, needed: Sequence[Node | Mark]) -> bool:
        while not self.folder.has_room(size):
            oldest = next(iter(self.stored), None)
            if oldest is None or oldest in needed:
                return False
            if (oldest.page if isinstance(oldest, Node) else oldest.slot) is None:
                self._remove(oldest)
            else:
                self._unstore(oldest)
        return True

    def _write(self, item: Node | Mark, line: list[Node | Mark]) -> bool:
        number = item.page if isinstance(item, Node) else item.slot
        if number is None or not self._make_room(max(self._size(item), 1), line):
            return False
        if isinstance(item, Node):
            data = self._runtime.read_page(number)
        else:
            data = self._runtime.read_slot(number, item.settled, item.length)
        if written := self.folder.write(place := self._place(item), data):
            self.stored[item] = place
        return written

    def _store(self, item: Node | Mark) -> bool:
        if item in self.stored:
            return True
        self._renew(line := _lineage(item))
        try:
            return all(each in self.stored or self._write(each, line) for each in line)
        finally:
            self._renew(line)

    def _unstore(self, item: Node | Mark) -> None:
        if place := self.stored.pop(item, None):
            self.folder.remove(place)

    def _load(self, item: Node | Mark) -> None:
        if item not in self.stored:
            return
        if (data := self.folder.read(self.stored[item], self._size(item))) is None:
            self._remove(item)
            return
        pool = self.pool if isinstance(item, Node) else self.slots
        assert pool
        with suppress(PoolFull):
            number = pool.take()
            if item not in self.stored:  # it made way on disk for what made way for it in memory
                pool.give_back(number)
                return
            try:
                (self._runtime.write_page if isinstance(item, Node) else self._runtime.write_slot)(number, data)
            except BaseException:
                pool.give_back(number)
                raise
            self._hold(item, number)

    def _renew(self, path: Sequence[Node | Mark]) -> None:
        for item in reversed(path):
            if item in self.stored:
                self.stored.move_to_end(item)

    def _touch(self, path: Sequence[Node | Mark]) -> None:
        super()._touch(path)
        self._renew(path)

    def close(self) -> None:
        """The most recently used are written last, and so stay if not all fit."""
        try:
            for node in list(self.nodes):
                self._store(node)
                for mark in list(node.marks):
                    self._store(mark)
            for place in self.stored.values():
                self.folder.touch(place)
        finally:
            self.folder.close()
