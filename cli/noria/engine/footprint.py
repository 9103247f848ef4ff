"""The bytes that one device needs for its share of a program."""

from functools import cached_property

from noria.engine.binding import lib
from noria.engine.pages import pages_for
from noria.engine.program import Buffer, Experts, FixedState, Place, Program, Split, State, Weight

TILE_ROWS = {Place.CPU: 512, Place.GPU: 2048}
GPU_COLUMN_MULTIPLE, GPU_ROW_MULTIPLE = 256, 8


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def host_slot_bytes(op: Experts) -> int:
    return sum(lib.noria_slot_bytes(stack.size // stack.experts) for stack in (op.gate, op.up, op.down))


class Footprint:
    def __init__(self, program: Program, place: Place) -> None:
        self.place, self._vocabulary = place, program.vocabulary
        self._summed_width = max((op.output.width for op in program.ops if op.summed), default=0)
        self.ops = [op for op in program.ops if op.place == place]
        self.experts_ops = [op for op in self.ops if isinstance(op, Experts)]

    def _stored_bytes(self, weight: Weight) -> int:
        if self.place == Place.CPU or weight.rows == 1:
            return weight.size
        padded = _round_up(weight.columns, GPU_COLUMN_MULTIPLE) * _round_up(weight.rows, GPU_ROW_MULTIPLE)
        return weight.size * padded // (weight.columns * weight.rows)

    def _stack_bytes(self, op: Experts) -> int:
        return sum(map(self._stored_bytes, (op.gate, op.up, op.down)))

    @cached_property
    def expert_bytes(self) -> int:
        return sum(map(self._stack_bytes, self.experts_ops))

    @cached_property
    def other_weight_bytes(self) -> int:
        stacks = {stack for op in self.experts_ops for stack in (op.gate, op.up, op.down)}
        return sum(map(self._stored_bytes, {weight for op in self.ops for weight in op.uses(Weight)} - stacks))

    def slot_bytes(self, op: Experts) -> int:
        if self.place == Place.CPU:
            return host_slot_bytes(op)
        return self._device_slot_bytes

    @cached_property
    def _device_slot_bytes(self) -> int:
        """A device's slots are all as large as its largest expert, each matrix aligned."""
        return max(self._stack_bytes(op) // op.gate.experts for op in self.experts_ops) + 4096

    @cached_property
    def page_bytes(self) -> int:
        return sum(state.page_bytes for state in {state for op in self.ops for state in op.uses(State)})

    @cached_property
    def fixed_bytes(self) -> int:
        """Of one slot of fixed-size state."""
        return sum(state.slot_bytes for op in self.ops for state in op.uses(FixedState))

    def state_bytes(self, positions: int) -> int:
        return pages_for(positions) * self.page_bytes

    @cached_property
    def _buffers(self) -> set[Buffer]:
        return {buffer for op in self.ops for buffer in op.uses(Buffer)}

    def work_bytes(self, rows: int, outputs: int, streams: bool) -> int:
        """An upper bound on a step's buffers and the back end's scratch space."""
        tile = min(rows, TILE_ROWS[self.place])
        # A latent attention's heads are very wide, and never outlive their tile.
        tiled = {op.output for op in self.ops if op.split is Split.LATENT_HEADS}
        height = {buffer: tile if buffer in tiled else rows for buffer in self._buffers}
        buffers = sum(4 * buffer.width * (outputs if buffer.outputs_only else height[buffer]) for buffer in height)
        largest_input = max((op.input.width * height[op.input] for op in self.ops if op.input), default=0)
        routed_row = max((op.used * (4 * op.output.width + 6 * op.gate.rows) for op in self.experts_ops), default=0)
        exchanges = 8 * (rows * self._summed_width + outputs * self._vocabulary)
        return buffers + exchanges + 8 * largest_input + routed_row * (rows if streams else tile)
