"""The benchmarks are rarely run, so they must at least load."""

import json
import runpy
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
from helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(file.stem for file in ROOT.glob("bench/*.py")))
def test_a_benchmark_loads(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "atheris", MagicMock())  # tests do not install the fuzzer
    namespace = runpy.run_path(str(ROOT / f"bench/{name}.py"), run_name=f"bench.{name}")
    assert namespace["__doc__"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_run_survives_a_fault_of_each_kind():
    command = [sys.executable, ROOT / "bench/faults.py", "--faults", "3", "--jobs", "train_ctc"]
    totals = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert totals["SIGKILL"] == totals["SIGTERM"] == totals["full disk"] == 1
