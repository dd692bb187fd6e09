"""The manual: its links lead somewhere, its flags exist, and its quick commands run."""

import io
import re
import shlex
import shutil
from contextlib import redirect_stdout, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import soundfile
from helpers import ROOT, WORDS, beeps, lay_out

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "configs/paper/README.md"]
RECIPES = sorted(ROOT.glob("configs/**/*.yaml"))


def by_name(path):
    return str(path.relative_to(ROOT))


def commands(text):
    """The words after `python`, for each line that runs a script or a module of ours."""
    pattern = r"^(?:# |.*\| )?python ((?:\S+\.py|-m (?:bench|nanoaudio)\.)[^#\n]*)"
    unbroken = text.replace("\\\n", " ")  # a backslash continues a command on the next line
    return [shlex.split(line) for line in re.findall(pattern, unbroken, re.MULTILINE)]


def quoted_commands(text):
    """Those within a sentence."""
    return commands("\n".join(re.findall(r"`(python [^`\n]*)`", text)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@cache
def flags_of(file):
    """From a script's --help. A benchmark may need packages that tests lack, so its source is read."""
    text = (ROOT / file).read_text()
    if "/" not in file:
        with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
            import_module(Path(file).stem).main(["--help"])
        text = printed.getvalue()
    return set(re.findall(r"--[\w-]+", text))


@pytest.mark.parametrize("page", sorted(PAGES), ids=by_name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", sorted(PAGES) + RECIPES, ids=by_name)
def test_commands_name_flags_and_recipes_that_exist(page):
    for words in commands(page.read_text()) + quoted_commands(page.read_text()):
        file = words[1].replace(".", "/") + ".py" if words[0] == "-m" else words[0]
        if not (ROOT / file).exists():  # an installed package has the root's scripts as its modules
            file = file.removeprefix("nanoaudio/")
        given = {word.strip("[]") for word in words if re.fullmatch(r"\[?--[\w-]+\]?", word)}
        assert given <= flags_of(file), words
        assert all((ROOT / word).exists() for word in words if word.startswith("configs/")), words


@pytest.fixture
def desk(corpus, tmp_path, monkeypatch):
    """A working folder with the inputs that the manual speaks of."""
    for folder in "my-recordings", "transcribed":
        for i in range(12):
            text = " ".join(WORDS[: 1 + i % 4])
            lay_out(tmp_path, {f"{folder}/{i}.txt": text})
            soundfile.write(tmp_path / f"{folder}/{i}.wav", beeps(text, seed=100 * len(folder) + i), 16_000)
    for i, name in enumerate(["interview.mp4", "recordings/2020/talk.wav", "recordings/2021/talk.wav"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(corpus / f"{i}.wav", tmp_path / name)
    lay_out(tmp_path, {"segmented/story.wav": None, "segmented/story.rttm": "SPEAKER story 1 0 1.5 <NA> <NA> Ann"})
    monkeypatch.chdir(tmp_path)
    return tmp_path


def follow(text, ctc_run):
    """Run the commands, with a tiny model for the released one, and two steps for a training run."""
    for script, *words in commands(text.replace("facebook/w2v-bert-2.0", str(ctc_run))):
        if words[-1] == "-":  # it needs a microphone
            continue
        if script.startswith("train_"):
            words += "--steps 2 --batch-seconds 4 --lr 1e-6".split()
        with open("printed.txt", "a") as file, redirect_stdout(file):
            import_module(Path(script).stem).main(words)


def test_the_readmes_path_for_a_new_language_runs(desk, ctc_run):
    section = (ROOT / "README.md").read_text().split("## An hour of your language")[1].split("\n## ")[0]
    follow(section, ctc_run)
    assert '"cer"' in (desk / "printed.txt").read_text()
    assert " --> " in (desk / "drafts/interview.srt").read_text()


@pytest.mark.slow
def test_the_loop_runs(desk, ctc_run):
    follow((ROOT / "docs/loop.md").read_text(), ctc_run)
    for made in "audit.jsonl", "drafts/2021/talk.eaf", "round2/story.eaf", "errors.html", "runs/small/best.pt":
        assert (desk / made).exists()
    assert '"model_labelled": true' in (desk / "data/all/manifest.jsonl").read_text()
