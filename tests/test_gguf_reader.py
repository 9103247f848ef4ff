"""Reading GGUF headers: whole, sharded, cut short and damaged."""

import os
import struct

import gguf
import numpy as np
import pytest
from gguf import GGUFValue, GGUFValueType

from noria.engine.binding import lib
from noria.errors import NoriaError
from noria.files.gguf_reader import ModelFile, type_name
from tiny_models import TYPES, Tensor, TinyModel, write_gguf

HUGE = 2**63 + 5


def string(text):
    return struct.pack("<Q", len(text)) + text


def entry(key, type, value):
    return string(key) + struct.pack("<I", type) + value


def array(type, count, values=b""):
    return entry(b"list", 9, struct.pack("<IQ", type, count) + values)


def tensor(name=b"t", shape=(32,), type=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type, offset)


def raw_gguf(entries=(), tensors=(), version=3, counts=None):
    counts = counts or (len(tensors), len(entries))
    return b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*entries, *tensors]) + bytes(1024)


def contents(file):
    return {name: (info.type, info.shape, file.read(info)) for name, info in file.tensors.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_tensors_match_the_reference_reader(path, alignment):
    TinyModel("mixtral", "Q4_K", layers=1, experts=2).write_gguf(path, {"general.alignment": alignment})
    file, reference = ModelFile.open(path), gguf.GGUFReader(path)
    assert list(file.tensors.values()) == [
        (item.name, 0, item.data_offset, item.tensor_type, tuple(item.shape), item.n_bytes)
        for item in reference.tensors
    ]
    assert file.read(file.tensors["output.weight"]) == reference.tensors[2].data.tobytes()
    assert dict(file.metadata) == {
        key: field.contents() for key, field in reference.fields.items() if not key.startswith("GGUF.")
    }


def test_every_value_type_alone_and_in_an_array(path):
    values = {"FLOAT32": 0.5, "FLOAT64": 0.1, "BOOL": True, "STRING": "é\n😀"}
    for bits in (8, 16, 32, 64):
        values |= {f"UINT{bits}": 2**bits - 1, f"INT{bits}": -(2 ** (bits - 1))}
    single = {name: GGUFValue(value, GGUFValueType[name]) for name, value in values.items()}
    lists = {f"{name}s": GGUFValue([item.value] * 2, GGUFValueType.ARRAY, item.type) for name, item in single.items()}
    metadata = ModelFile.open(write_gguf(path, single | lists)).metadata
    for name, value in values.items():
        assert (metadata[name], type(metadata[name]), metadata[f"{name}s"]) == (value, type(value), [value] * 2)
        assert (metadata.array_length(name), metadata.array_length(f"{name}s")) == (None, 2)


@pytest.mark.parametrize(
    "strings", [[], [b""], [b"", b"a", b""], [b"a\0b", b"\0"], [b"\xe2\x82", b"\xac"], [b"\0", b"\xff", b"a"]]
)
def test_awkward_strings_keep_their_places(path, strings):
    path.write_bytes(raw_gguf([array(8, len(strings), b"".join(map(string, strings)))]))
    assert ModelFile.open(path).metadata["list"] == [item.decode(errors="replace") for item in strings]


def test_a_large_vocabulary(path):
    tokens = [f"Ġtoken{index}" for index in range(250_000)]
    path.write_bytes(raw_gguf([array(8, len(tokens), b"".join(string(token.encode()) for token in tokens))]))
    assert ModelFile.open(path).metadata["list"] == tokens


def test_checked_look_ups_name_the_key(path):
    metadata = ModelFile.open(write_gguf(path, {"count": 3, "flag": True, "words": ["a"]})).metadata
    assert metadata.require("count", float) == 3.0
    assert metadata.optional("absent", int, 7) == 7
    assert metadata.require_array("words", str) == ["a"]
    for key, kind in [("absent", int), ("flag", int), ("count", str), ("words", str)]:
        with pytest.raises(NoriaError, match=key):
            metadata.require(key, kind)
    with pytest.raises(NoriaError, match="words is not an array of integers"):
        metadata.require_array("words", int)


def test_version_2(path):
    path.write_bytes(raw_gguf([entry(b"key", 4, struct.pack("<I", 7))], [tensor()], version=2))
    file = ModelFile.open(path)
    assert (file.metadata["key"], file.tensors["t"].size) == (7, 128)


def test_every_type_has_its_name_and_size(path):
    # The package's size for Q8_1, which no file holds, dates from when its two scales were F32.
    types = {type: size for type, size in gguf.GGML_QUANT_SIZES.items() if type.name != "Q8_1" and type <= 41}
    tensors = {type.name: Tensor(type.name, np.zeros((3, 2 * size), np.uint8)) for type, (_, size) in types.items()}
    for name, info in ModelFile.open(write_gguf(path, {}, tensors)).tensors.items():
        assert (type_name(info.type), info.size) == (name, tensors[name].data.size)
        assert lib.noria_type_supported(info.type) == (name in TYPES)


def test_an_unknown_type_still_opens(path):
    path.write_bytes(raw_gguf(tensors=[tensor(type=200)]))
    info = ModelFile.open(path).tensors["t"]
    assert (type_name(info.type), info.size) == ("unknown type 200", 0)


BAD_FILES = {
    "empty": b"",
    "HTML": b"\n<!DOCTYPE html><html>Sign in</html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1\n",
    "JSON": b'{"error": "not found"}',
    "safetensors": struct.pack("<Q", 60) + b'{"a": {}}',
    "PyTorch": b"PK\x03\x04" + bytes(40),
    "old GGML": b"tjgg\x03\0\0\0",
    "zeros": bytes(100),
    "not a GGUF": b"hi",
    "version 1 ": raw_gguf(version=1),
    "version 4 ": raw_gguf(version=4),
    "big-endian": raw_gguf(version=3 << 24),
    f"{HUGE} tensors": raw_gguf(counts=(HUGE, 0)),
    f"{HUGE} metadata entries": raw_gguf(counts=(0, HUGE)),
    f"name of {HUGE} bytes": raw_gguf([struct.pack("<Q", HUGE)]),
    f"list declares {HUGE} elements": raw_gguf([array(4, HUGE)]),
    "metadata runs past the end": raw_gguf([entry(b"key", 8, struct.pack("<Q", 2**64 - 1))]),
    "array of arrays": raw_gguf([array(9, 1)]),
    "value type 13": raw_gguf([entry(b"key", 13, b"")]),
    "key twice": raw_gguf([entry(b"key", 7, b"\1")] * 2),
    "alignment is 0": raw_gguf([entry(b"general.alignment", 4, bytes(4))]),
    "alignment is 48": raw_gguf([entry(b"general.alignment", 4, struct.pack("<I", 48))]),
    "alignment is not a uint32": raw_gguf([entry(b"general.alignment", 8, string(b"32"))]),
    "5 dimensions": raw_gguf(tensors=[tensor(shape=(1,) * 5)]),
    "impossibly large": raw_gguf(tensors=[tensor(shape=(2**32, 2**32))]),
    "not whole Q4_K blocks": raw_gguf(tensors=[tensor(type=12)]),
    "offset 4": raw_gguf(tensors=[tensor(offset=4)]),
    f"offset {2**64 - 32}": raw_gguf(tensors=[tensor(offset=2**64 - 32)]),
    "cut short": raw_gguf(tensors=[tensor(shape=(2**40,))]),
    "t and u overlap": raw_gguf(tensors=[tensor(), tensor(b"u", offset=96)]),
    "t is already in": raw_gguf(tensors=[tensor(), tensor(offset=128)]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(path, cause):
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises(NoriaError, match=f"model.gguf: .*{cause}"):
        ModelFile.open(path)


def test_a_huge_length_inside_a_huge_file(path):
    path.write_bytes(raw_gguf([entry(b"key", 8, struct.pack("<Q", 2**33))]))
    os.truncate(path, 2**34)
    with pytest.raises(NoriaError, match="limit of 128 MiB"):
        ModelFile.open(path)


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("pipe", "not a regular file"), (".", "not a regular file"), ("absent", "No such file")]:
        with pytest.raises(NoriaError, match=cause):
            ModelFile.open(tmp_path / name)


def test_every_cut_is_noticed(path):
    write_gguf(path, {"name": "x", "words": ["a", "bc"]}, {"a": np.ones((2, 8)), "b": np.ones(3)})
    last = ModelFile.open(path).tensors["b"]
    for size in range(path.stat().st_size - 1, 0, -1):
        os.truncate(path, size)
        if size == last.offset + last.size:  # whole, from a writer that does not pad the end
            ModelFile.open(path)
        else:
            with pytest.raises(NoriaError, match="cut short"):
                ModelFile.open(path)


def test_a_cut_after_opening(path):
    file = ModelFile.open(TinyModel().write_gguf(path))
    os.truncate(path, 0)
    assert file.metadata["general.architecture"] == "llama"
    with pytest.raises(NoriaError, match="cut short"):
        file.read(file.tensors["output.weight"])


def write_shards(folder, model=None, **options):
    folder.mkdir(exist_ok=True)
    (model or TinyModel()).write_gguf(folder / "model.gguf", **({"split_max_tensors": 8} | options))
    return sorted(folder.iterdir())


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_opens_the_whole_model(tmp_path, tiny_gguf, small_first_shard):
    shards = write_shards(tmp_path, small_first_shard=small_first_shard)
    assert len(shards) == 3 + small_first_shard
    for shard in shards:
        file = ModelFile.open(shard)
        assert (file.paths, file.metadata["llama.block_count"]) == (shards, 2)
        assert contents(file) == contents(ModelFile.open(tiny_gguf()))


def test_shards_that_are_links_to_blobs(tmp_path, tiny_gguf):
    shards = write_shards(tmp_path / "snapshot")
    for index, shard in enumerate(shards):
        shard.symlink_to(shard.rename(tmp_path / f"{index:064x}"))
    (tmp_path / "favourite.gguf").symlink_to("snapshot/" + shards[1].name)
    for path in (shards[2], tmp_path / "favourite.gguf"):
        assert contents(ModelFile.open(path)) == contents(ModelFile.open(tiny_gguf()))


@pytest.mark.parametrize("fault", ["missing", "cut", "whole model", "other shard", "other family", "renamed"])
def test_a_bad_shard_is_named(tmp_path, fault):
    named, bad, last = write_shards(tmp_path / "ours")
    match fault:
        case "missing":
            bad.unlink()
        case "cut":
            os.truncate(bad, bad.stat().st_size - 1)
        case "whole model":
            TinyModel().write_gguf(bad)
        case "other shard":
            bad.write_bytes(last.read_bytes())
        case "other family":
            write_shards(tmp_path / "theirs", TinyModel("mixtral"))[1].replace(bad)
        case "renamed":
            named = bad = bad.rename(tmp_path / "second.gguf")
    with pytest.raises(NoriaError, match=bad.name):
        ModelFile.open(named)


def test_a_shard_of_another_split_is_named(tmp_path):
    first, second, _ = write_shards(tmp_path / "ours")
    write_shards(tmp_path / "theirs", split_max_tensors=9)[1].replace(second)
    with pytest.raises(NoriaError, match=second.name):
        ModelFile.open(first)


def test_merged_shards_are_one_file(path):
    TinyModel().write_gguf(path, {"split.no": 0, "split.count": 0, "split.tensors.count": 21})
    assert ModelFile.open(path).paths == [path]
