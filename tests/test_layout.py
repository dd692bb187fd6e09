"""The shape of the repository."""

import ast
from graphlib import TopologicalSorter

from helpers import ROOT, SCRIPTS

import models as plain_models
from nanoaudio import models


def imports(file):
    """The top-level modules and packages of ours that a file imports."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "nanoaudio":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("nanoaudio."):
            yield node.module.split(".")[1]


def test_a_script_is_one_module_under_both_its_names():
    assert plain_models is models


def test_training_scripts_share_only_two_files():
    for script in SCRIPTS:
        only_for_captions = {"caption_scores", "glove"} if script == "train_caption" else set()
        assert set(imports(ROOT / f"{script}.py")) == {"models", "preprocess"} | only_for_captions


def test_imports_form_no_circle():
    graph = {file.stem: set(imports(file)) for file in [*ROOT.glob("*.py"), *ROOT.glob("nanoaudio/*.py")]}
    for file in ROOT.glob("nanoaudio/*/*.py"):
        graph.setdefault(file.parent.name, set()).update(set(imports(file)) - {file.parent.name})
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("checkpoints") < order.index("models") < order.index("infer")
