"""Which parts of a checkpoint make up each GGUF tensor."""

import re
from collections import defaultdict
from collections.abc import Mapping

import gguf
import numpy as np

from noria.errors import NoriaError
from noria.files.convert.checkpoint import Computed, Stored, Tensor, join_scales
from noria.files.convert.config import Config

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"

# A checkpoint that also sees or hears keeps its text model under one of these names, beside the towers.
_TEXT_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_TOWER = re.compile(r"(?:model\.)?(?:visual|(?:vision|audio)_tower|multi_modal_projector|embed_(?:vision|audio))\.")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.(.+)")
_MOE = r"model\.layers\.(?P<layer>\d{1,9})\.(?:mlp|block_sparse_moe)\."
_ROUTER = re.compile(_MOE + r"(?:gate|router|router\.layer)\.weight")
_ONE_EXPERT = re.compile(_MOE + r"experts\.(?P<expert>\d{1,9})\.(?P<part>w[123]|(?:gate|up|down)_proj)\.weight")
_ALL_GATES_AND_UPS = re.compile(_MOE + r"(?:experts\.gate_up_proj|input_linear\.weight)")
_ALL_DOWNS = re.compile(_MOE + r"(?:experts\.down_proj|output_linear\.weight)")
_EXPERT_PARTS = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}


def _experts_name(match: re.Match[str], part: str) -> str:
    return f"blk.{match['layer']}.ffn_{part}_exps.weight"


def _stack(name: str, experts: dict[int, Stored]) -> Tensor:
    parts = []
    for index in range(len(experts)):
        if index not in experts:
            raise NoriaError(f"the checkpoint lacks expert {index} of {name}")
        if experts[index].shape != experts[0].shape:
            raise NoriaError(f"{experts[index].name} and {experts[0].name} differ in shape")
        parts.append(experts[index])
    return Tensor((len(parts), *parts[0].shape), parts)


def _half(fused: Stored, which: int) -> Tensor:
    """Each expert has its gate's rows, then its up matrix's."""
    if len(fused.shape) != 3 or fused.shape[1] % 2:
        raise NoriaError(f"{fused.name} has the unexpected shape {list(fused.shape)}")
    experts, rows, columns = fused.shape[0], fused.shape[1] // 2, fused.shape[2]
    parts = [fused.part((2 * expert + which) * rows * columns, (rows, columns)) for expert in range(experts)]
    return Tensor((experts, rows, columns), parts)


def _same_values(first: Stored | Computed, second: Stored | Computed) -> bool:
    values = [(piece.read() for piece in tensor.pieces(2**20)) for tensor in (first, second)]
    return first.shape == second.shape and all(map(np.array_equal, *values))


def _settle_output(tensors: dict[str, Tensor], config: Config) -> None:
    """A GGUF without an output matrix uses its embedding."""
    if not config.tied:
        if OUTPUT not in tensors:
            config.settings.fail("tie_word_embeddings is not set, but the checkpoint has no lm_head.weight")
    elif OUTPUT in tensors:
        embedding = tensors.setdefault(EMBEDDING, tensors[OUTPUT])
        if _same_values(embedding.parts[0], tensors[OUTPUT].parts[0]):
            del tensors[OUTPUT]


def _order(name: str) -> tuple[int, str]:
    """Layer by layer, so that a forward step reads the file from front to back."""
    if name.startswith("blk."):
        return int(name.split(".")[1]), name
    return (-1 if name == EMBEDDING else 2**31), name


def _renamed(name: str, renames: Mapping[str, str]) -> str | None:
    prefix = ""
    if match := _LAYER.fullmatch(name):
        prefix, name = f"blk.{match[1]}.", match[2]
    if name in renames:
        return prefix + renames[name]
    module, _, suffix = name.rpartition(".")
    return f"{prefix}{renames[module]}.{suffix}" if module in renames and suffix in ("weight", "bias") else None


def _text_model(checkpoint: list[Stored], config: Config) -> dict[str, Stored]:
    kept = [stored for stored in checkpoint if not _TOWER.match(stored.name)]
    if len(kept) < len(checkpoint):
        config.notices.append("only the text model is converted, not its vision or audio parts")
    named = {
        (name := config.usual_name(_TEXT_MODEL.sub("", stored.name))): stored._replace(name=name) for stored in kept
    }
    if len(named) < len(kept):
        config.settings.fail("the checkpoint holds two text models")
    return named


def arrange(checkpoint: list[Stored], config: Config) -> dict[str, Tensor]:
    """The GGUF tensors by name, in file order."""
    architecture = next((key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.architecture), None)
    names = gguf.get_tensor_name_map(architecture, config.layers) if architecture else None
    found: list[tuple[str, Tensor]] = []
    stacks: dict[str, dict[int, Stored]] = defaultdict(dict)
    text_model = _text_model(join_scales(checkpoint, config.fp8_block) if config.fp8_block else checkpoint, config)
    for stored in text_model.values():
        if (placed := config.place(stored, text_model)) is not None:
            found += placed.items()
            continue
        whole = Tensor.whole(stored)
        if name := _renamed(stored.name, config.renames):
            found.append((name, whole))
        elif match := _ONE_EXPERT.fullmatch(stored.name):
            stacks[_experts_name(match, _EXPERT_PARTS[match["part"]])][int(match["expert"])] = stored
        elif match := _ALL_GATES_AND_UPS.fullmatch(stored.name):
            found += [(_experts_name(match, part), _half(stored, which)) for which, part in enumerate(["gate", "up"])]
        elif match := _ALL_DOWNS.fullmatch(stored.name):
            found.append((_experts_name(match, "down"), whole))
        elif match := _ROUTER.fullmatch(stored.name):
            found.append((f"blk.{match['layer']}.ffn_gate_inp.weight", whole))
        elif stored.name.endswith(".rotary_emb.inv_freq"):
            pass  # follows from the config; old checkpoints stored it
        elif names and (name := names.get_name(stored.name, try_suffixes=(".weight", ".bias"))):
            found.append((name, whole))
        else:
            model = f"a {config.architecture} model of {config.layers} layers"
            raise NoriaError(f"{stored.path}: {model} has no use for the tensor {stored.name}")
    found += [(name, _stack(name, experts)) for name, experts in stacks.items()]

    tensors: dict[str, Tensor] = {}
    for name, tensor in found:
        if (earlier := tensors.setdefault(name, tensor)) is not tensor:
            raise NoriaError(f"{earlier.parts[0].name} and {tensor.parts[0].name} would both become {name}")
    _settle_output(tensors, config)
    return {name: config.revise(name, tensors[name]) for name in sorted(tensors, key=_order)}
