"""This process's part in a job, and how the ranks come to one plan. A process that runs alone is a job of one."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from noria.engine.loading import Blueprint, Post
from noria.engine.plan import MemoryPlan, PlanRequest
from noria.engine.program import Place
from noria.engine.runtime import Runtime
from noria.errors import NoriaError

if TYPE_CHECKING:
    from noria.parallel.group import Group

SAMPLE_BYTES = 1024
NCCL_LIBRARIES = {"cuda": "libnccl.so.2", "rocm": "librccl.so.1"}

Notify = Callable[[str], None]


def _identity(blueprint: Blueprint) -> str:
    """The program, and a sample of each tensor: hashing all would read what the other ranks hold."""
    from xxhash import xxh3_128

    digest = xxh3_128(str(blueprint.program).encode())
    for index, path in enumerate(blueprint.file.paths):
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            for weight in blueprint.program.weights:
                if weight.file == index:
                    size = min(weight.size, SAMPLE_BYTES)
                    digest.update(os.pread(file.fileno(), size, weight.offset + (weight.size - size) // 2))
    return digest.hexdigest()


def _summing_vendor(plan: MemoryPlan) -> str | None:
    """Of the GPU that holds all that this rank sums, if one does."""
    on_gpu = all(op.place is Place.GPU for op in plan.program.ops if op.summed)
    return plan.gpu_device.vendor if plan.gpu_device and on_gpu else None


@dataclass
class Job:
    post: Post
    group: "Group | None" = None
    interruptible: Callable[[], AbstractContextManager[None]] = nullcontext  # lets Ctrl-C end a wait for the others
    _runtime: Runtime | None = None

    def _share(self, message: Any) -> list[Any]:
        assert self.group
        with self.interruptible() if self.group.rank == 0 else nullcontext():
            return self.group.share(message)

    def next_order(self) -> Any:
        """For a follower: the limits to plan for, or None once rank 0 is done."""
        return self._share(None)[0]

    def note_loaded(self, runtime: Runtime) -> None:
        if self.group:
            self._runtime = runtime

    def dismiss(self) -> None:
        if self._runtime:
            self._runtime.close()
        self._share(None)

    def agree(
        self, draw: Callable[[PlanRequest, Notify], Blueprint], request: PlanRequest, notify: Notify
    ) -> Blueprint:
        """Each rank plans for its own memory. All then take the shortest window and the narrowest step."""
        if not self.group:
            return draw(request, notify)
        if self.group.rank == 0:
            self._share(
                {
                    name: getattr(request, name)
                    for name in ("context", "outputs", "sequences", "pool", "budget", "revisits")
                }
            )
        notices: list[str] = []
        blueprint = draw(request, notices.append)
        plan = blueprint.plan
        own = [_identity(blueprint), str(blueprint.file.paths[0]), plan.context, plan.rows, plan.pool, notices]
        identities, paths, contexts, rows, pools, told = zip(*self._share(own), strict=True)
        if self.group.rank == 0:
            for rank, identity in enumerate(identities):
                if identity != identities[0]:
                    raise NoriaError(f"rank {rank} has another model ({paths[rank]}) than rank 0 ({paths[0]})")
                for notice in told[rank]:
                    if rank == 0 or notice not in notices:
                        notify(f"rank {rank}: {notice}" if rank else notice)
        if (plan.context, plan.rows, plan.pool) != (min(contexts), min(rows), min(pools)):
            blueprint = draw(replace(request, context=min(contexts), rows=min(rows), pool=min(pools)), lambda _: None)
        blueprint = replace(blueprint, plan=replace(blueprint.plan, slots=min(self._share(blueprint.plan.slots))))
        # This also keeps a rank from loading while another still looks at the free memory.
        vendor, *other_vendors = set(self._share(_summing_vendor(blueprint.plan)))
        nccl = os.environ.get("NORIA_NCCL_LIBRARY", NCCL_LIBRARIES[vendor]) if vendor and not other_vendors else None
        return replace(blueprint, settings=replace(blueprint.settings, ranks=self.group.handle, nccl_library=nccl))


current_job = ContextVar("job", default=Job(Post()))  # noqa: B039 (a job of one is never changed)
