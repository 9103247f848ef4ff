"""Fuzz targets for the parsers that are our own. Each takes any bytes, and may fail only with a NoriaError.

test_mutations.py gives them seeded inputs. `fuzzing.py TARGET FOLDER [libFuzzer's options]` runs one under libFuzzer,
through atheris; scripts/fuzz.sh does that with the sanitizers.
"""

import json
import os
import struct
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(["noria"]) if __name__ == "__main__" else nullcontext():
    from xxhash import xxh3_64_intdigest

    from conformance.harness import Backend, chunked
    from families import TOKENS, all_cases
    from noria.engine.binding import ffi
    from noria.engine.generation import Request
    from noria.engine.native_program import NativeProgram
    from noria.engine.sampling import SamplingOptions
    from noria.engine.snapshots import Snapshots
    from noria.errors import NoriaError
    from noria.files.gguf_reader import ModelFile
    from noria.files.saved_state import StateMiss
    from noria.models import build_program
    from noria.text.tokenizer import Tokenizer
    from tiny_generation import Model
    from tiny_models import Notices

NARROW, WIDE = chunked(TOKENS, [2, 1]), chunked(TOKENS, [17, 1])


def write_models(folder):
    return [case.write_gguf(folder, "Q8_0") for case in all_cases().values()]


class Headers:
    """An input picks a family's GGUF and replaces its start. It goes as far as a step."""

    def __init__(self, folder):
        self.paths = write_models(folder)
        self.contents = [path.read_bytes() for path in self.paths]
        ends = [min(info.offset for info in ModelFile.open(path).tensors.values()) for path in self.paths]
        self.seeds = [bytes([index]) + self.contents[index][:end] for index, end in enumerate(ends)]

    def __call__(self, data):
        index, start = data[0] % len(self.paths) if data else 0, data[1:]
        with self.paths[index].open("r+b", buffering=0) as stream:
            stream.write(start)
            try:
                return self._load(self.paths[index])
            finally:
                os.pwrite(stream.fileno(), self.contents[index][: len(start)], 0)

    def _load(self, path):
        with suppress(NoriaError):
            file = ModelFile.open(path)
            assert len(dict(file.metadata)) == len(file.metadata)
            size = path.stat().st_size
            assert all(info.offset + info.size <= size for info in file.tensors.values())
            Backend().run(build_program(file), NARROW, threads=1)
            Tokenizer.from_metadata(file.metadata).encode("Hello, 世界 12")
            return True
        return False


def has_valid_flags(program):
    """C leaves a bool other than 0 or 1 undefined, and cffi neither writes nor reads one."""
    kinds, ops = ffi.typeof("noria_op_kind").elements, list(program.ops[0 : program.n_ops])
    arguments = [getattr(op, kinds.get(op.kind, "").removeprefix("NORIA_OP_").lower(), op) for op in ops]
    try:
        for item in [*program.buffers[0 : program.n_buffers], *ops, *arguments]:
            for name, field in ffi.typeof(item).fields:
                if field.type.cname == "_Bool":
                    getattr(item, name)
    except ValueError:
        return False
    return True


class Programs:
    """An input picks a family's program, and edits the words of its tables. What the validator lets by must run."""

    EDIT = struct.Struct("<BHBi")  # table, row, word, value
    TABLES = ("ops", "ops", "ops", "weights", "buffers", "states", "fixed_states")

    def __init__(self, folder):
        self.programs = [build_program(ModelFile.open(path), lookahead=True) for path in write_models(folder)]
        self.seeds = [bytes([index]) + bytes(self.EDIT.size) for index in range(len(self.programs))]

    def _edit(self, native, table, row, word, value):
        name = self.TABLES[table % len(self.TABLES)]
        if not (count := getattr(native, f"n_{name}")):
            return
        item = getattr(native, name) + row % count
        words, usable = ffi.cast("int32_t *", item), range(ffi.sizeof(item[0]) // 4)
        if name == "weights":  # a caller answers for its pointers, and for the size of what they point to
            if item.file < 0:
                return
            usable = usable[ffi.offsetof("noria_weight", "type") // 4 :]
        at = usable[word % len(usable)]
        words[at] = value if table & 128 else (words[at] + (value + 8) % 17 - 8 + 2**31) % 2**32 - 2**31

    def __call__(self, data):
        if not data:
            return False
        program, steps = self.programs[data[0] % 64 % len(self.programs)], WIDE if data[0] & 64 else NARROW
        native = NativeProgram(program)
        for edit in self.EDIT.iter_unpack(data[1 : len(data) - (len(data) - 1) % self.EDIT.size]):
            self._edit(native.pointer, *edit)
        if not has_valid_flags(native.pointer):
            return False
        with suppress(NoriaError), mock.patch("noria.engine.runtime.NativeProgram", lambda _: native):
            with Backend().open(program, steps, threads=1, expert_cache_bytes=data[0] // 128 << 20) as runtime:
                for step in steps:
                    runtime.step_greedy(step)
            return True
        return False


class States:
    """An input is a saved state's header. It gets valid checksums, or nothing past them would be reached."""

    REQUEST = Request(TOKENS[:70], SamplingOptions(seed=1), 2, ignore_eos=True)

    def __init__(self, folder):
        cases, self.path = all_cases(), folder / "state"
        recurrent, plain = (cases[name].write_gguf(folder, "Q8_0") for name in ("qwen35", "gemma3"))
        self.models = [Model(recurrent, context=256), Model(plain, context=256), Model(plain, context=None, budget=192)]
        self.snapshots = [Snapshots(model.engine, Notices()) for model in self.models]
        self.saved, self.seeds = [], []
        for index, (model, snapshots) in enumerate(zip(self.models, self.snapshots, strict=True)):
            model.reply(self.REQUEST)
            snapshots.save(self.path, model.sequence)
            content = self.path.read_bytes()
            end = 20 + int.from_bytes(content[12:20], "little")
            self.seeds.append(bytes([index]) + content[20:end])
            header = json.loads(content[20:end])
            sizes = [header["page_bytes"]] * header["n_pages"] + [header["slot_bytes"]] * len(header["checkpoints"])
            self.saved.append((content[:12], [content[(end := end + 8 + size) - size : end] for size in sizes]))

    def __call__(self, data):
        index = data[0] % len(self.models) if data else 0
        (start, blocks), model, checksum = self.saved[index], self.models[index], 0
        with self.path.open("wb") as file:
            file.write(start + len(data[1:]).to_bytes(8, "little"))
            for block in [data[1:], *blocks]:
                checksum = xxh3_64_intdigest(block, checksum)
                file.write(block + checksum.to_bytes(8, "little"))
        with suppress(StateMiss):
            for prompt in (None, self.REQUEST.prompt):
                model.sequence.roll_back(0)
                self.snapshots[index].restore(self.path, model.sequence, prompt)
                model.reply(self.REQUEST, cold=False)
            return True
        return False


TARGETS = {"gguf": Headers, "program": Programs, "state": States}


def main():
    name, folder, *options = sys.argv[1:]
    corpus = Path(folder, "corpus")
    corpus.mkdir(parents=True, exist_ok=True)
    target = TARGETS[name](Path(folder))
    for index, seed in enumerate(target.seeds):
        (corpus / f"seed-{index}").write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], str(corpus), f"-artifact_prefix={folder}/", *options], lambda data: target(data) and None
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
