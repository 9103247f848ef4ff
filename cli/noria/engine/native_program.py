"""A program in the structures of native/noria.h."""

from typing import Any

from noria.engine.binding import ffi, lib
from noria.engine.program import HeadColumns, Matmul, Op, Program, State, Weight


class NativeProgram:
    """A program as a `noria_program`. `pointer` is valid while this object lives."""

    def __init__(self, program: Program) -> None:
        self._owned: list[Any] = []
        tables = (program.weights, program.buffers, program.states, program.fixed_states)
        self._indexes: dict[object, int] = {item: index for table in tables for index, item in enumerate(table)}
        arrays: dict[str, tuple[str, list[Any]]] = {
            "files": ("char *", [self._array("char", bytes(path)) for path in program.files]),
            "weights": ("noria_weight", [self._weight(weight) for weight in program.weights]),
            "buffers": ("noria_buffer", [(buffer.width, buffer.outputs_only) for buffer in program.buffers]),
            "states": ("noria_state", [self._state(state) for state in program.states]),
            "fixed_states": ("noria_fixed_state", [(s.values, s.row_values, s.tail) for s in program.fixed_states]),
            "ops": ("noria_op", [self._op(op) for op in program.ops]),
        }
        self.pointer = ffi.new("noria_program *")
        for name, (element, items) in arrays.items():
            setattr(self.pointer, name, self._array(element, items))
            setattr(self.pointer, f"n_{name}", len(items))

    def _array(self, element: str, items: Any) -> Any:
        self._owned.append(ffi.new(f"{element}[]", items))
        return self._owned[-1]

    def _weight(self, weight: Weight) -> dict[str, Any]:
        names = ("file", "offset", "type", "columns", "rows", "experts", "row_stride", "expert_stride")
        fields = {name: getattr(weight, name) for name in names}
        values = ffi.NULL if weight.values is None else self._array("char", weight.values)
        return fields | {"name": self._array("char", weight.name.encode()), "values": values}

    def _state(self, state: State) -> dict[str, Any]:
        names = ("type", "value_type", "heads", "head_size", "ratio")
        kind = lib.NORIA_STATE_PAGED_ENTRIES if state.ratio else lib.NORIA_STATE_PAGED_KV
        return {name: getattr(state, name) for name in names} | {"kind": kind}

    def _argument(self, name: str, value: Any) -> Any:
        if name.endswith("norm"):
            return (self._indexes[value.weight], value.epsilon) if value else (lib.NORIA_NONE, 0.0)
        if isinstance(value, HeadColumns):
            return value
        if isinstance(value, tuple):
            return [self._argument(name, item) for item in (*value, *[None] * (lib.NORIA_MAX_PARTS - len(value)))]
        if value is None:
            return lib.NORIA_NONE
        return value if isinstance(value, int | float) else self._indexes[value]

    def _op(self, op: Op) -> dict[str, Any]:
        common = ("place", "input", "output", "summed", "fixed_state", "pass_index")
        fields = {name: self._argument(name, getattr(op, name)) for name in common}
        fields["kind"] = getattr(lib, f"NORIA_OP_{op.kind.upper()}")
        if arguments := {name: self._argument(name, value) for name, value in op.arguments().items()}:
            fields[op.kind] = arguments | ({"n_parts": len(op.weights)} if isinstance(op, Matmul) else {})
        return fields
