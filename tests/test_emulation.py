"""The emulated GPU finds the mistakes that it is there to find."""

import shlex
import subprocess

import pytest

from gpu_plugins import CXX, EMULATION_FOLDER, ROOT, plugin_names, plugin_path

CASES = [
    "block_barrier",
    "divergence",
    "overrun",
    "async_copy",
    "bulk_copy",
    "overlapped_launch",
    "upload_stream",
    "host_reuse",
]


@pytest.fixture(scope="module")
def planted_faults(tmp_path_factory):
    if "hopper" not in plugin_names():
        pytest.skip("NORIA_TEST_GPUS leaves out the emulated Hopper")
    plugin_path("hopper")
    program = tmp_path_factory.mktemp("emulation") / "planted_faults"
    runtime = (EMULATION_FOLDER / "hopper/objects/tests/emulation").glob("*.o")
    flags = ["-std=c++17", "-pthread", "-Inative", "-Itests/emulation", "-DNORIA_EMULATION", "-DEMULATE_HOPPER"]
    command = [
        *shlex.split(CXX),
        *flags,
        *runtime,
        "-xc++",
        "tests/emulation/planted_faults.cu",
    ]
    subprocess.run([*command, "-o", program], cwd=ROOT, check=True)
    return program


@pytest.mark.parametrize("case", CASES)
def test_a_right_program_passes_and_a_faulty_one_fails(planted_faults, case, tmp_path):
    assert subprocess.run([planted_faults, case], cwd=tmp_path, timeout=60).returncode == 0
    assert subprocess.run([planted_faults, case, "faulty"], cwd=tmp_path, timeout=60).returncode != 0
