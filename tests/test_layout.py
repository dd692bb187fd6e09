"""The shape of the repository."""

import ast
import re
import subprocess
import sys

import pytest
from helpers import ROOT, SCRIPTS, arguments

import models as plain_models
from nanoaudio import models

# From the bottom up. A module or folder imports only those that come before it.
ORDER = """
    _build console storage cache_folder audiofiles without_torch textfiles alphabet corpora plots blobs
    data_record huggingface old_checkpoints checkpoints nn acoustics search timing language captions training
    preprocess models train_ctc pretrain_ssl train_diffusion train_caption inference infer export check runs
""".split()
OWN_MODULES = {"train_caption": {"captions"}, "train_ctc": {"inference"}}  # no other training script's
READING = {"audiofiles", "textfiles", "corpora"}  # users' files
BLOB_WRITING = {"choices", "decoding", "labels", "report", "shard_writer", "splits", "writing"}
USING = {"infer", "export", "inference", "search", "language", "timing"}
FILES = sorted({*ROOT.glob("*.py"), *ROOT.glob("nanoaudio/**/*.py")} - {ROOT / "nanoaudio/__init__.py"})


def part_of(file):
    return file.relative_to(ROOT).with_suffix("").parts[file.parent != ROOT]


def imports(file):
    """The scripts, modules and folders of ours that a file imports, in whichever way."""
    names = []
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.removeprefix("nanoaudio.").partition(".")[0] for name in names} & set(ORDER)


def test_a_script_is_one_module_under_both_its_names():
    assert plain_models is models


@pytest.mark.parametrize("script", SCRIPTS)
def test_training_scripts_share_only_two_files(script):
    assert imports(ROOT / f"{script}.py") == {"models", "preprocess"} | OWN_MODULES.get(script, set())


def test_imports_point_down():
    for file in FILES:
        if part_of(file) in ORDER:  # a script of your own may import anything
            above = set(ORDER[ORDER.index(part_of(file)) + 1 :])
            assert imports(file) & above <= OWN_MODULES.get(file.stem, set()), file


def test_every_part_of_the_package_has_its_place():
    assert {part_of(file) for file in FILES if file.parent != ROOT} <= set(ORDER)


def loaded_by(script, words):
    """The files of ours that a command has loaded when it ends."""
    program = f"import sys, {script}; {script}.main(sys.argv[1:]); print(*map(repr, sys.modules.values()))"
    printed = subprocess.check_output([sys.executable, "-c", program, *words], cwd=ROOT, text=True)
    return [file for file in FILES if repr(str(file)) in printed]


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_training_loads_nothing_that_reads_files_or_uses_a_model(script, blobs, tmp_path):
    flags = "--steps 2" + " --language-model false --shuffle 1 --noise generated" * (script == "train_ctc")
    files = loaded_by(script, arguments(script, blobs, tmp_path, flags))
    assert "training" in set(map(part_of, files))
    assert not (READING | USING) & set(map(part_of, files))
    assert not BLOB_WRITING & {file.stem for file in files if part_of(file) == "blobs"}
    assert sum(len(file.read_bytes().splitlines()) for file in files) <= 9500


@pytest.mark.slow
def test_reading_files_loads_nothing_that_trains_or_uses_a_model(corpus, tmp_path):
    parts = set(map(part_of, loaded_by("preprocess", [corpus / "speech.csv", "--out", tmp_path])))
    assert READING <= parts
    assert not parts & {*USING, *SCRIPTS, "models", "training", "checkpoints"}


def test_no_method_or_class_is_replaced_at_run_time():
    for file in FILES:
        assert not re.search(r"method-assign|__class__ =|\.forward =|__dict__", file.read_text("utf-8")), file
