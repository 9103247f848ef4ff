#!/usr/bin/env python3
"""Prove and time a GPU back end on this machine's card. Needs no network; writes its own models.

Stages, all by default:
  build        the library, and the plug-in for this card
  conformance  every test that runs on a GPU
  sanitizer    compute-sanitizer's memcheck and racecheck over a part of those tests (CUDA only)
  older        the kernels for sm_75 and sm_80, which the driver translates, on a part of those tests (CUDA only)
  equality     Qwen3-30B-A3B's shape gives the same bits resident, streamed from memory or disk, and with drafts
  dense        the speed of Llama-2-7B's shape
  sparse       the speed of Qwen3-30B-A3B's shape, resident
  link         the same, streamed from pinned memory
  disk         the same, streamed from disk
"""

import argparse
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
GPU_TESTS = ["tests/conformance", "tests/test_gpu_models.py"]
SANITIZED_TESTS = {
    "memcheck": "whole_layer or batch_splits or every_tier",
    "racecheck": "whole_layer and (Q4_0 or Q6_K or F16)",
}
OLDER_TARGETS = ["sm_75", "sm_80"]
OLDER_TESTS = "whole_layer or head_sizes or mixed or every_batch_size or every_tier"
CUDA_STAGES = ["sanitizer", "older"]
EQUALITY_LAYERS = 4


class Model(NamedTuple):
    shape: str
    on_disk: bool = False  # otherwise in memory where there is room, which is quicker to write and to load
    layers: int | None = None


DENSE, SPARSE = Model("llama-2-7b"), Model("qwen3-30b-a3b")
SPARSE_ON_DISK = SPARSE._replace(on_disk=True)
SHALLOW = SPARSE_ON_DISK._replace(layers=EQUALITY_LAYERS)
STAGE_MODELS = {"equality": SHALLOW, "dense": DENSE, "sparse": SPARSE, "link": SPARSE, "disk": SPARSE_ON_DISK}
STAGES = ["build", "conformance", *CUDA_STAGES, *STAGE_MODELS]


class StageFailed(Exception):
    pass


class Check:
    def __init__(self, arguments: argparse.Namespace, disk_folder: Path, memory_folder: Path) -> None:
        self.vendor: str = arguments.vendor
        self.mix: str = arguments.mix
        self.timeout: float = arguments.timeout
        self.disk_folder, self.memory_folder = disk_folder, memory_folder
        paths = os.pathsep.join(filter(None, [str(ROOT / "cli"), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"PYTHONPATH": paths, "NORIA_TEST_GPUS": self.vendor, "HIP_PLATFORM": "amd"}
        self.models: dict[Model, Future[Path]] = {}
        self.figures: list[str] = []

    def run(self, *words: object, capture: bool = False, **variables: str) -> str:
        command = [str(word) for word in words]
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE if capture else None}
        environment = self.environment | variables
        try:
            result = subprocess.run(command, cwd=ROOT, env=environment, timeout=self.timeout, text=True, **options)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise StageFailed(str(error)) from None
        if result.returncode:
            raise StageFailed(f"status {result.returncode} from {' '.join(command)[:200]}\n{result.stdout or ''}")
        return str(result.stdout)

    def noria(self, command: list[str], model: Model, *options: object) -> Any:
        words = [*command, "-m", self.models[model].result(), "--device", self.vendor, "--json", "-q", *options]
        return json.loads(self.run(sys.executable, "-m", "noria", *words, capture=True))

    def path_of(self, model: Model) -> Path:
        folder = self.disk_folder if model.on_disk else self.memory_folder
        return folder / f"{model.shape}-{self.mix}-{model.layers or 'all'}.gguf"

    def write_model(self, model: Model) -> Path:
        path = self.path_of(model)
        if not path.exists():
            layers = ["--layers", model.layers] if model.layers else []
            self.run(sys.executable, "scripts/random_model.py", model.shape, self.mix, path, *layers)
            with path.open("rb") as file:
                os.fsync(file.fileno())
        return path

    @functools.cached_property
    def limits_program(self) -> Path:
        compiler = ["nvcc", "-arch=native"] if self.vendor == "cuda" else ["hipcc", "-x", "hip"]
        program = ROOT / ".build" / "gpu_limits"
        self.run(*compiler, "-O3", "-std=c++17", "-Inative", "scripts/gpu_limits.cu", "-o", program, "-lpthread")
        return program

    @functools.cached_property
    def device_limits(self) -> dict[str, Any]:
        limits: dict[str, Any] = json.loads(self.run(self.limits_program, capture=True))
        self.record(f"{limits['card']}: reads its memory at {limits['memory']} GB/s; uploads at {limits['link']} GB/s")
        return limits

    def record(self, figure: str) -> None:
        self.figures.append(figure)
        print(figure)

    def build(self) -> None:
        self.run(sys.executable, "build.py", f"--{self.vendor}", "native", capture=True)

    def pytest(self, selection: str) -> list[object]:
        return [sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=8", *GPU_TESTS, "-k", selection]

    def conformance(self) -> None:
        workers = ["-n", min(8, len(os.sched_getaffinity(0)))] if importlib.util.find_spec("xdist") else []
        self.run(*self.pytest(self.vendor), *workers)

    def sanitizer(self) -> None:
        def under(tool: str) -> None:
            sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1, "--print-limit", 5]
            self.run(*sanitizer, *self.pytest(f"cuda and ({SANITIZED_TESTS[tool]})"))

        with ThreadPoolExecutor() as threads:
            list(threads.map(under, SANITIZED_TESTS))

    def older(self) -> None:
        def under(target: str) -> None:
            folder = ROOT / ".build" / target
            self.run(sys.executable, "build.py", "--folder", folder, "--cuda", target, capture=True)
            self.run(*self.pytest(f"cuda and ({OLDER_TESTS})"), NORIA_LIB_DIR=str(folder / "lib"))

        with ThreadPoolExecutor() as threads:
            list(threads.map(under, OLDER_TARGETS))

    def equality(self) -> None:
        prompt = ["-p", "the wheel turns and the buckets rise, " * 8, "--raw", "-c", 1024]
        sampling = ["-n", 48, "--temp", 0, "--ignore-eos", "--logprobs", 4]
        ways = {
            "resident": ["--stream-experts", "off"],
            "with drafts": ["--stream-experts", "off", "--pld", "--pld-ngram", 1, "--pld-fixed-k"],
            "streamed from memory": ["--gpu-expert-cache", "200M", "--expert-cache", "4G"],
            "streamed from disk": ["--gpu-expert-cache", "100M", "--expert-cache", "200M"],
        }
        with ThreadPoolExecutor() as threads:
            replies = list(threads.map(lambda way: self.noria([], SHALLOW, *prompt, *sampling, *way), ways.values()))
        for way, reply in zip(ways, replies, strict=True):
            if reply["logprobs"] != replies[0]["logprobs"]:
                raise StageFailed(f"the log-probabilities differ {way}")
            if way.startswith("streamed") and not reply["stats"]["expert_misses"]:
                raise StageFailed(f"nothing was {way}")

    def bench(self, model: Model, limit: str, bound: Callable[[], float], *options: object) -> None:
        for written in self.models.values():
            written.exception()  # Nothing else may run during a timing.
        most = bound()
        for row in self.noria(["bench"], model, *options):
            seconds = sum((row["n_prompt"] + row["n_gen"]) / rate for rate in row["samples_ts"])
            moved = {"link": row["bytes_uploaded"], "disk": row["bytes_read"]}
            rate = moved[limit] / seconds / 1e9 if limit in moved else row["gb_per_second"]
            share = f"{rate:7.1f} GB/s, {rate / most:.0%} of the {limit} limit"
            place = f"from {'disk' if limit == 'disk' else 'pinned memory'}" if limit in moved else "resident"
            figure = f"{model.shape:14}{self.mix:7}{place:19}{row['test']:15}{row['avg_ts']:9.1f} tokens/s"
            self.record(f"{figure} {share}" if row["n_gen"] or limit in moved else figure)

    def dense(self) -> None:
        self.bench(DENSE, "memory", lambda: self.device_limits["memory"], "-p", "8,512", "-d", "0,2048", "-r", 5)

    def sparse(self) -> None:
        self.bench(SPARSE, "memory", lambda: self.device_limits["memory"], "--stream-experts", "off", "-r", 5)

    def link(self) -> None:
        caches = ["--gpu-expert-cache", "2G", "--expert-cache", "40G"]
        self.bench(SPARSE, "link", lambda: self.device_limits["link"], *caches, "-n", 32)

    def disk(self) -> None:
        def disk_limit() -> float:
            limit = json.loads(self.run(self.limits_program, self.models[SPARSE_ON_DISK].result(), capture=True))
            self.record(f"the disk reads at {limit['disk']} GB/s")
            return float(limit["disk"])

        caches = ["--gpu-expert-cache", "1G", "--expert-cache", "2G"]
        self.bench(SPARSE_ON_DISK, "disk", disk_limit, *caches, "-n", 16, "-r", 1, "--no-warmup")

    def run_stages(self, stages: list[str]) -> bool:
        outcomes = []
        subprocess.run([sys.executable, "build.py"], cwd=ROOT, stdout=subprocess.DEVNULL, check=True)  # for the writers
        with ThreadPoolExecutor(2) as writers:
            writing: dict[Path, Future[Path]] = {}  # Where memory is short, two stages share one file.
            for model in (STAGE_MODELS[stage] for stage in stages if stage in STAGE_MODELS):
                path = self.path_of(model)
                self.models[model] = writing[path] = writing.get(path) or writers.submit(self.write_model, model)
            for stage in stages:
                print(f"== {stage}")
                start, outcome = time.monotonic(), "passed"
                try:
                    getattr(self, stage)()
                except StageFailed as failure:
                    print(failure)
                    outcome = "FAILED"
                outcomes.append(f"{stage:12}{outcome}{time.monotonic() - start:6.1f} s")
                if stage == "build" and outcome == "FAILED":
                    writers.shutdown(cancel_futures=True)
                    break
        print("\n".join(["== summary", *outcomes, *self.figures]))
        return not any("FAILED" in outcome for outcome in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE")
    parser.add_argument("--vendor", choices=["cuda", "rocm"], default="rocm" if Path("/dev/kfd").exists() else "cuda")
    parser.add_argument("--mix", choices=["Q4_0", "Q4_K_M", "Q8_0"], default="Q4_0", help="the models' quantisation")
    parser.add_argument("--models", type=Path, help="a folder on the disk to test; models are kept there and reused")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each command")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}")
    stages = arguments.stages or [stage for stage in STAGES if stage not in CUDA_STAGES or arguments.vendor == "cuda"]

    (ROOT / ".build").mkdir(exist_ok=True)
    roomy = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 48 << 30
    with (
        tempfile.TemporaryDirectory(dir=ROOT / ".build") as on_disk,
        tempfile.TemporaryDirectory(dir="/dev/shm" if roomy else on_disk) as in_memory,
    ):
        disk_folder = (arguments.models or Path(on_disk)).resolve()
        disk_folder.mkdir(parents=True, exist_ok=True)
        memory_folder = Path(in_memory) if roomy and not arguments.models else disk_folder
        sys.exit(not Check(arguments, disk_folder, memory_folder).run_stages(stages))


if __name__ == "__main__":
    main()
