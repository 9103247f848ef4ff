import runpy

from gpu_plugins import ROOT


def test_the_header_is_what_its_script_writes():
    script = runpy.run_path(str(ROOT / "scripts/codebooks.py"))
    assert script["PATH"].read_text() == script["header"]()
