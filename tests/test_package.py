import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, metrics

pytestmark = pytest.mark.slow


def test_installed_wheel_runs_the_demo(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT / "data/embedded", source / "data/embedded")
    shutil.copytree(ROOT / "nanoaudio", source / "nanoaudio")
    for file in [
        *ROOT.glob("*.py"),
        *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE")),
    ]:
        shutil.copy(file, source)
    for stray in "console.py", "scratch.py":
        (source / stray).write_text("raise SystemExit('a stray file')")
    work.mkdir()
    (work / "models.py").write_text("raise SystemExit('this is the user\\'s own models.py')")

    def run(*command):
        done = subprocess.run(
            command, cwd=work, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    (wheel,) = source.glob("dist/*.whl")
    assert {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == {
        "nanoaudio"
    }
    assert "nanoaudio/scratch.py" not in zipfile.ZipFile(wheel).namelist()
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    run(sys.executable, "-m", "nanoaudio.train_ctc", "--steps", "2", "--nprocs", "2", "--out", "run")
    assert metrics(work / "run")[-1]["step"] == 2
    clip = next(site.glob("nanoaudio/data/embedded/speech/*.ogg"))
    assert json.loads(run(site / "bin/nanoaudio-infer", "run", clip, "--format", "jsonl"))["seconds"] > 1
    released = shutil.copytree(ROOT / "tests/released/v1", tmp_path / "v1")
    assert run(sys.executable, ROOT / "tests/released/program.py", released, "nanoaudio").endswith("kept\n")

    rows = list(map(json.loads, (work / "data/demo/manifest.jsonl").open()))
    for key in "speaker", "text":  # held-out voices and word sequences are in one split only
        assert len({(row[key], row["split"]) for row in rows}) == len({row[key] for row in rows})
    assert len({word for row in rows for word in row["text"].split()}) >= 30
    assert sum(file.stat().st_size for file in clip.parent.iterdir()) < 5e6
