"""Records the references of some modules' cases, and prints how far Noria is from them.

It needs torch, transformers and llama-cpp-python: `PYTHONPATH=cli:tests python -m families.record MODULE ...`
"""

import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
from safetensors import safe_open

from conformance.harness import Backend, chunked
from families import POSITIONS, TOKENS, cases_of, layout_of
from noria.files.gguf_reader import ModelFile
from noria.models import build_program


def published_shapes(case, folder):
    """Saving undoes transformers' own renaming and fusing."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**json.loads(json.dumps(case.config)))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "np") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def transformers_logits(folder, tokens=TOKENS, positions=POSITIONS):
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, positions].numpy()


def llama_cpp_logits(path):
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=512, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    model.eval(TOKENS)
    return model.scores[POSITIONS].copy()


def record(case, folder, found):
    if not case.forward:
        found["shapes"] = case.shapes = case.shapes or published_shapes(case, folder / "fresh")
        found["transformers"] = transformers_logits(case.write_folder(folder / case.name))
    path = case.write_gguf(folder)
    if case.llama_cpp and not case.forward:
        found["llama.cpp"], found["layout"] = llama_cpp_logits(path), layout_of(ModelFile.open(path))
    ours = Backend().run(build_program(ModelFile.open(path)), chunked(TOKENS, [len(TOKENS)]))[POSITIONS]
    for name in {"transformers", "llama.cpp"} & found.keys():
        errors = np.abs(ours - found[name]).max(axis=1).round(4)
        print(f"{case.name}: logits spread over {ours.std():.2f}, and differ from those of {name} by {errors}")


def main():
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    failed = False
    for module in sys.argv[1:]:
        arrays = {}
        for case in cases_of(module):
            found = {}
            with tempfile.TemporaryDirectory() as folder:
                try:
                    record(case, Path(folder), found)
                except Exception:  # what was found so far serves to debug the rest
                    traceback.print_exc()
                    failed = True
            for what, value in found.items():
                arrays[f"{case.name}/{what}"] = json.dumps(value).encode() if isinstance(value, dict) else value
        if arrays:
            np.savez_compressed(case.references, **arrays)
    sys.exit(failed)


if __name__ == "__main__":
    main()
