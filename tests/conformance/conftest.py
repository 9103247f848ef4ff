import os
import zlib
from collections import defaultdict

import pytest

from conformance.harness import ONE_OF_EACH_KIND, Sketch, all_backends

ON_EVERY_BACKEND = "test_every_batch_size"


@pytest.fixture(params=all_backends(), ids=str)
def backend(request):
    return request.param


@pytest.fixture
def sketch(tmp_path):
    yield Sketch(tmp_path / "weights")
    (tmp_path / "weights").unlink()


def pytest_collection_modifyitems(config, items):
    """Types share their kernels, so most of the product of tests, types and back ends is left to NORIA_TEST_FULL=1.

    Every back end runs one test on all types, and every CPU back end all tests on one type of each kind. Each other
    case goes to one CPU back end and one emulated GPU, which differ from case to case. A real GPU runs everything.
    """
    if os.environ.get("NORIA_TEST_FULL"):
        return
    cases = defaultdict(list)
    for item in items:
        rest = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        backend = rest.pop("backend", None)
        is_sampled = "sketch" in item.fixturenames and item.originalname != ON_EVERY_BACKEND
        is_rare = "type_name" in rest and rest["type_name"] not in ONE_OF_EACH_KIND
        if backend and is_sampled and (backend.emulated or (is_rare and not backend.gpu)):
            cases[f"{item.name.replace(str(backend), '')} {backend.emulated}"].append(item)
    left_out = set()
    for case, choices in cases.items():
        choices.pop(zlib.crc32(case.encode()) % len(choices))
        left_out.update(choices)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
