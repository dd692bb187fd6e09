"""The benchmarks are rarely run, so at least they must load."""

import runpy
import sys
from unittest.mock import MagicMock

import pytest
from helpers import ROOT


@pytest.mark.parametrize("name", sorted(file.stem for file in ROOT.glob("bench/*.py")))
def test_a_benchmark_loads(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "atheris", MagicMock())  # tests do not install the fuzzer
    namespace = runpy.run_path(str(ROOT / f"bench/{name}.py"), run_name=f"bench.{name}")
    assert namespace["__doc__"]
