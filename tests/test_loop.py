"""Random rounds of docs/loop.md. Whatever is added, drafted, corrected or moved, no score is flattered."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import beeps, prepare, train
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nanoaudio import infer, preprocess
from nanoaudio.corpora import Corpus

SPOKEN = ["ab cd bad", "dac ab", "bad cd"]
STARTS = [0, 3.6, 6.9]
ACTIONS = ["add", "draft", "label", "correct", "move", "recut", "retrain", "go on"]


def utterance_of(audio, start):
    """The truth that the product must find by itself: a talk keeps its number through every move."""
    return Path(audio).stem.split("_")[0], int(np.abs(np.array(STARTS) - start).argmin())


class Project:
    def __init__(self, folder, drafter):
        self.folder = folder
        self.drafter = drafter
        self.n_made = 0
        self.corrected = set()  # the talks whose drafts a person has edited
        self.by_hand = set()
        self.trained_on = {}  # each run's utterances
        for _ in range(3):
            self.add(0)

    def new(self, pattern):
        self.n_made += 1
        return self.folder / pattern.format(self.n_made)

    def record(self, pattern):
        path = self.new(pattern)
        path.parent.mkdir(parents=True, exist_ok=True)
        parts = [
            part for i, text in enumerate(SPOKEN) for part in (beeps(text, 10 * self.n_made + i), np.zeros(40_000))
        ]
        soundfile.write(path, np.concatenate(parts), 16_000)
        return path

    def transcribe(self, audio, shift=0.0):
        lines = [
            f"{start + shift:.2f} {start + shift + 0.9:.2f} {text}" for start, text in zip(STARTS, SPOKEN, strict=True)
        ]
        audio.with_suffix(".txt").write_text("\n".join(lines))
        self.by_hand.add(utterance_of(audio, 0)[0])

    def pick(self, pattern, choice):
        files = sorted(self.folder.glob(pattern))
        return files[choice % len(files)] if files else None

    def add(self, choice):
        self.transcribe(self.record("transcribed/{}.wav"))

    def draft(self, choice):
        audio = self.record("recordings/{}.wav") if choice % 3 else self.pick("transcribed/**/*.wav", choice)
        form = ["eaf", "textgrid"][choice % 2]
        infer.main([str(self.drafter), str(audio), "--format", form, "--out", str(self.folder / "drafts")])

    def label(self, choice):
        audio = self.pick("*/*.wav", choice) or self.record("recordings/{}.wav")
        infer.main([str(self.drafter), str(audio), "--format", "clips", "--out", str(self.folder / "drafts")])

    def correct(self, choice):
        if draft := self.pick("drafts/**/*.[eT]*", choice):
            draft.write_text(draft.read_text().replace("dac ab", "dac ab ab"))
            self.corrected.add(utterance_of(draft, 0)[0])

    def move(self, choice):
        """A copy of a talk and its transcript, under another name."""
        audio = self.pick("transcribed/**/*.wav", choice)
        copy = self.new(f"transcribed/copies/{audio.stem}_{{}}.wav")
        copy.parent.mkdir(exist_ok=True)
        for suffix in ".wav", ".txt":
            shutil.copy(audio.with_suffix(suffix), copy.with_suffix(suffix))

    def recut(self, choice):
        self.transcribe(self.pick("transcribed/**/*.wav", choice), shift=0.05 * (1 + choice % 3))

    def sources(self):
        return [path for name in ("drafts", "transcribed") if (path := self.folder / name).exists()]

    def retrain(self, choice, init=None):
        place = self.new("round{}")
        rows, _ = prepare(*self.sources(), "--val-fraction", 0.2 + choice % 3 / 10, out=place / "speech")
        alone, _ = prepare(self.folder / "transcribed", "--val-fraction", 0.2 + choice % 3 / 10, out=place / "alone")
        sides = {
            name: {utterance_of(row["audio"], row["start"]) for row in rows if row["split"] == name}
            for name in ("train", "val")
        }
        assert not sides["train"] & sides["val"]
        assert [row for row in rows if row["split"] == "val"] == [row for row in alone if row["split"] == "val"]

        inherited = self.trained_on.get(init, set())
        if not sides["val"] <= inherited:
            run = train("train_ctc", place, place / "run", "--steps 1" + f" --init {init}" * bool(init))
            self.trained_on[run] = sides["train"] | inherited

    def go_on(self, choice):
        self.retrain(choice, init=next(reversed(self.trained_on), None))

    def check_scores(self):
        for run, trained_on in self.trained_on.items():
            model = infer.load(run)
            for source in [*self.sources(), *self.folder.glob("round*/speech")]:
                try:
                    scored = model.evaluate(source, "all", Corpus()).clips
                except preprocess.InputError as error:
                    assert "--split train" in str(error) or "cannot judge" in str(error)
                    continue
                utterances = {utterance_of(clip.audio, clip.start) for clip in scored}
                assert not utterances & trained_on
                assert {talk for talk, _ in utterances} <= self.by_hand | self.corrected
            validation = json.loads((run.parent / "speech/report.json").read_text())["validation"]
            assert model.score(run.parent / "speech")["clips"] <= int(validation.split()[0])


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 11)), min_size=4, max_size=10))
@example([("retrain", 0), ("draft", 1), ("correct", 0), ("move", 1), ("recut", 2), ("add", 0), ("go on", 2)])
def test_no_clip_is_both_trained_on_and_scored(ctc_run, actions):
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), ctc_run)
        for action, choice in [*actions, ("retrain", 1)]:
            getattr(project, action.replace(" ", "_"))(choice)
        project.check_scores()
