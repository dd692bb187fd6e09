"""The speedrun's two commands, on a clone of Killkan's shape that holds beeps."""

import json
import shutil

import pympi
import pytest
import soundfile
from helpers import ROOT, WORDS, beeps

from bench import killkan, speedrun
from nanoaudio import preprocess

NUMBERS = (1, 2, 10)


def text_of(chapter, number):
    return " ".join(WORDS[(chapter + i * number) % 4] for i in range(1 + number % 3))


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    root = tmp_path_factory.mktemp("killkan")
    for chapter in range(1, 14):
        folder = root / f"data/Chapter{chapter}"
        for number in NUMBERS:
            clip = folder / f"{number}/{number}.mp4"
            clip.parent.mkdir(parents=True)
            soundfile.write(clip, beeps(text_of(chapter, number), 100 * chapter + number), 16_000, format="WAV")
            eaf = pympi.Eaf()
            eaf.add_linked_file(f"file:///elsewhere/{clip.name}", str(clip.relative_to(root)), "video/mp4")
            eaf.add_annotation("default", 0, 400, text_of(chapter, number))
            eaf.to_file(str(clip.with_suffix(".eaf")))
        shutil.copy(clip, folder / "whole chapter.mp4")
    shutil.copytree(root / "data/Chapter2", root / "data/Chapter1/Chapter1")
    return root


@pytest.fixture(scope="module")
def tables(clone, tmp_path_factory):
    out = tmp_path_factory.mktemp("set") / "kichwa"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(killkan, "N_CLIPS", {"train": 15, "dev": 3, "test": 3})
        killkan.main([str(clone), "--out", str(out)])
    return out


@pytest.mark.slow
def test_the_set_is_split_by_chapter_and_in_order(tables):
    rows = [f"audio/c07-{number:03}.flac,{text_of(7, number)}" for number in NUMBERS]
    assert (tables / "test.csv").read_text().splitlines() == ["audio,text", *rows]
    assert len((tables / "train.csv").read_text().splitlines()) == 1 + 15
    assert sorted(path.stem[-2:] for path in (tables / "bare").iterdir()) == ["08", "09", "10", "11", "12"]
    n_samples = sum(len(beeps(text_of(8, number))) + 8000 for number in NUMBERS)
    assert soundfile.info(tables / "bare/chapter-08.flac").frames == n_samples


def test_a_clone_with_other_clips_is_refused_before_anything_is_written(clone, tmp_path):
    with pytest.raises(SystemExit, match="found 15 clips for train"):
        killkan.main([str(clone), "--out", str(tmp_path / "kichwa")])
    assert not (tmp_path / "kichwa").exists()


@pytest.mark.parametrize("name, n_train", [("all", 15), ("ten", 3), ("audio", 20)])
def test_no_blob_trains_on_a_held_out_chapter(tables, tmp_path, name, n_train):
    folder = speedrun.make_blob(tables, tmp_path, name)
    rows = [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]
    assert len(preprocess.load(folder).split("train")) == n_train
    assert not any("c07-" in row["audio"] for row in rows)
    assert {row["split"] for row in rows if "c06-" in row["audio"]} == {"val"}


@pytest.mark.parametrize("line", ["init: runs/mine", "noise: my-noises"])
def test_a_recipe_that_learns_from_more_is_refused(tables, tmp_path, line):
    (tmp_path / "entry.yaml").write_text(line)
    with pytest.raises(SystemExit, match="entry.yaml:1: .*training clips alone"):
        speedrun.main([str(tables), str(tmp_path / "entry.yaml"), "--work", str(tmp_path / "work")])


def test_our_own_recipes_keep_the_rules():
    recipes = [ROOT / "configs/speedrun.yaml", *ROOT.glob("configs/speedrun/*.yaml")]
    assert len(recipes) > 1
    for recipe in recipes:
        speedrun.check_recipe(recipe)  # it raises if one does not


def test_a_row_has_the_mean_the_range_and_the_longest_time():
    runs = [[speedrun.Stage("train_ctc", "", minutes, "2 x Zen", "abc1234")] for minutes in (9, 10.5, 8)]
    scores = [{"cer": cer, "wer": 0.5} for cer in (0.1, 0.11, 0.15)]
    assert speedrun.row("mine", runs, scores) == (
        "| mine | 12.0% | 10.0 to 15.0 | 50.0% | 10.5 (too long) | 2 x Zen | abc1234 |"
    )


@pytest.mark.slow
def test_an_entry_runs_and_is_trained_again_only_if_its_recipe_changes(tables, tmp_path, capsys):
    recipe = tmp_path / "entry.yaml"

    def enter(n_steps):
        recipe.write_text(f"steps: {n_steps}\nbatch_seconds: 4\nsizes: layers=1")
        speedrun.main([str(tables), str(recipe), "--work", str(tmp_path / "work"), "--seeds", "1"])
        return capsys.readouterr().out, {path: path.stat().st_mtime_ns for path in tmp_path.glob("work/*/last.pt")}

    first = enter(2)
    assert first[0].startswith("| entry | ") and len(first[1]) == 1
    assert enter(2) == first
    assert len(enter(3)[1]) == 2
