import pytest

from conformance.harness import Sketch, all_backends


@pytest.fixture(params=all_backends(), ids=str)
def backend(request):
    return request.param


@pytest.fixture
def sketch(tmp_path):
    yield Sketch(tmp_path / "weights")
    (tmp_path / "weights").unlink()
