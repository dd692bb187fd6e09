"""What a run leaves for comparing it with others: its summary, its table, and wandb's view of it."""

import csv
import json
import shutil
import statistics
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, arguments, metrics, stop_at, train
from no_curves import real_curves

import nanoaudio
from nanoaudio import infer, runs, train_ctc

TINY = "--sizes layers=1,dim=32,hidden=32,planes=4 --steps 4 --val-every 2"


def summary(run):
    return json.loads((run / "summary.json").read_text())


@pytest.fixture(scope="module")
def sweep(blobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for optimizer, seed in ("adamw", 0), ("adamw", 1), ("sgd", 0):
        flags = f"{TINY} --optimizer {optimizer} --lr 0.01 --seed {seed} --best-by loss --language-model false"
        train("train_ctc", blobs, folder / optimizer / f"seed{seed}", flags)
    return folder


@pytest.mark.slow
def test_a_row_for_each_setting(sweep, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("nanoaudio.plots.curves", real_curves)
    runs.main([*map(str, sorted(sweep.iterdir())), "--csv", f"{tmp_path}/t.csv", "--plot", f"{tmp_path}/t.png"])
    header, adamw, sgd = map(str.split, capsys.readouterr().out.splitlines())
    assert header == ["name", "optimizer", "runs", "val_loss", "best_step", "minutes"]
    best = [min(row["val_loss"] for row in metrics(run)) for run in sweep.glob("adamw/*")]
    assert adamw[:6] == ["seed", "adamw", "2", f"{statistics.mean(best):.4g}", "±", f"{statistics.stdev(best):.4g}"]
    assert sgd[:3] == ["seed0", "sgd", "1"] and "±" not in sgd
    first, second = csv.DictReader((tmp_path / "t.csv").open())
    assert (first["val_loss"], first["val_loss_std"], second["val_loss_std"]) == (adamw[3], adamw[5], "")
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_table_replaces_no_file_of_the_users(sweep, tmp_path):
    (tmp_path / "t.csv").write_text("mine")
    with pytest.raises(SystemExit, match="would be overwritten"):
        runs.main([str(sweep), "--csv", f"{tmp_path}/t.csv"])


def test_unfinished_and_damaged_runs_are_not_averaged_in(sweep, blobs, tmp_path, monkeypatch, capsys):
    shutil.copytree(sweep / "adamw", tmp_path, dirs_exist_ok=True)
    (tmp_path / "seed1/metrics.jsonl").write_text("{\n")
    stop_at(monkeypatch, 3)
    with pytest.raises(SystemExit, match="143"):
        flags = f"{TINY} --optimizer adamw --lr 0.01 --seed 2 --best-by loss --language-model false"
        train("train_ctc", blobs, tmp_path / "seed2", flags)
    runs.main([str(tmp_path), str(tmp_path / "seed0"), str(tmp_path / "absent")])
    printed = capsys.readouterr()
    assert [line.split()[1:3] for line in printed.out.splitlines()] == [
        ["finished", "runs"],
        ["True", "1"],
        ["False", "1"],
    ]
    assert "seed1 has no step yet, or its logs are damaged" in printed.err and "absent holds no run" in printed.err


def test_runs_with_one_time_limit_share_a_row(sweep, tmp_path):
    for steps, run in enumerate(shutil.copytree(sweep / "adamw", tmp_path / "timed").iterdir(), 100):
        (run / "summary.json").write_text(json.dumps(summary(run) | {"time_limit": 5}))
        (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("\nsteps: 4", f"\nsteps: {steps}"))
    assert len(runs.by_setting(runs.read_results([tmp_path]))) == 1


def test_runs_of_earlier_releases_are_read():
    for run in ROOT / "tests/released/run-0.3/head", ROOT / "tests/released/v2/head":
        (result,) = runs.read_results([run])
        assert result.figures["val_cer"] == torch.load(run / "last.pt")["state"]["best"][0]


@pytest.mark.slow
def test_the_best_step_is_stored_and_outlives_a_resume(blobs, tmp_path, monkeypatch, capsys):
    errors = iter([0.5, 0.2, 0.4])
    monkeypatch.setattr(train_ctc, "validate", lambda *_: {"loss": 1, "cer": next(errors)})
    for steps in 4, 6:
        train("train_ctc", blobs, tmp_path, f"{TINY} --steps {steps} --language-model false")
    assert summary(tmp_path).items() >= {"best_step": 4, "best_val_cer": 0.2, "steps": 6, "finished": True}.items()
    assert torch.load(tmp_path / "best.pt")["step"] == 4
    assert "with the best at step 4" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_a_summary_of_the_users_own_stays_and_a_copied_one_goes_on(sweep, blobs, tmp_path):
    flags = f"{TINY} --steps 6 --optimizer sgd --lr 0.01 --best-by loss --language-model false"
    copied, mine = (shutil.copytree(sweep / "sgd/seed0", tmp_path / name) for name in ("copied", "mine"))
    (copied / ".nanoaudio-outputs").unlink()
    (mine / "summary.json").write_text('{"note": 1}')
    assert summary(train("train_ctc", blobs, copied, flags))["steps"] == 6
    assert summary(train("train_ctc", blobs, mine, flags)) == {"note": 1}
    assert len({result.figures["val_loss"] for result in runs.read_results([tmp_path])}) == 1


@pytest.mark.slow
def test_the_closing_scores_are_those_of_the_model(blobs, tmp_path):
    run = train("train_ctc", blobs, tmp_path, TINY)
    assert summary(run)["final_cer"] == pytest.approx(infer.load(run).score(blobs / "speech", "val")["cer"], abs=1e-4)


def test_throughput_leaves_out_validation(blobs, tmp_path, monkeypatch):
    skipped, clock, recognise = [], time.perf_counter, train_ctc.recognise
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(skipped))
    monkeypatch.setattr(train_ctc, "recognise", lambda *args: skipped.append(1e6) or recognise(*args))
    train("train_ctc", blobs, tmp_path, f"{TINY} --language-model false")
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert skipped and all(row["audio_seconds_per_second"] > 1e-3 for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, weights",
    [
        ("train_ctc", {"ctc": 0.7, "intermediate": 0.3}),
        ("pretrain_ssl", {"contrastive": 1, "diversity": 1, "penalty": 0}),
        ("train_diffusion", {"denoising": 1, "ctc": 1}),
        ("train_caption", {"words": 1, "tagging": 1}),
    ],
)
def test_the_parts_of_a_loss_are_logged_apart(script, weights, blobs, tmp_path):
    (row,) = metrics(train(script, blobs, tmp_path, "--steps 1"))
    assert row["loss"] == pytest.approx(sum(weight * row[f"loss_{name}"] for name, weight in weights.items()), rel=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_an_edit_of_the_code_is_kept_as_a_diff(blobs, tmp_path, monkeypatch):
    def git(*words):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], cwd=checkout, check=True)

    checkout = tmp_path / "checkout"
    (checkout / "nanoaudio").mkdir(parents=True)
    (checkout / "models.py").write_text("a = 1\n")
    for command in "init -q", "add .", "commit -qm first --no-gpg-sign":
        git(*command.split())
    files = {"models.py": "a = 2\n", "train_mine.py": "b = 3\n", "nanoaudio/mine.py": "c = 4\n"}
    for name, text in (files | {"notes.txt": "private", "unrelated.py": "private"}).items():
        (checkout / name).write_text(text)
    monkeypatch.setattr(nanoaudio, "__file__", str(checkout / "nanoaudio/__init__.py"))
    monkeypatch.setitem(sys.modules, "train_mine", SimpleNamespace(__file__=str(checkout / "train_mine.py")))
    run = train("train_ctc", blobs, tmp_path / "run", f"{TINY} --language-model false")
    git("stash", "-qu")
    git("apply", run / json.loads((run / "versions.jsonl").read_text())["edited"])
    assert {file.relative_to(checkout).as_posix(): file.read_text() for file in checkout.rglob("*.py")} == files
    assert not (checkout / "notes.txt").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "environment, name, run_id",
    [
        ({"WAN": "1"}, "seed0 data=speech", None),
        ({"WAN": "1", "WANDB_NAME": "mine"}, "mine", None),
        (
            {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "agents"},
            "seed0 data=speech",
            "agents",
        ),  # as wandb agent starts it
    ],
)
def test_wandb_gets_a_telling_name_and_the_final_scores(environment, name, run_id, blobs, tmp_path, monkeypatch):
    import wandb

    seen, finish = {}, wandb.Run.finish

    def noting(run, **named):
        seen.update(name=run.name, id=run.id, config=dict(run.config), summary=dict(run.summary))
        finish(run, **named)

    monkeypatch.setattr(wandb.Run, "finish", noting)
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    try:
        train_ctc.main(
            [*arguments("train_ctc", blobs, tmp_path / "seed0", TINY), "--weight_decay=0.1", "--overfit=False"]
        )
    finally:
        wandb.teardown()
    assert seen["name"].startswith(name) and ("weight_decay=0.1" in seen["name"] or name == "mine")
    assert seen["id"] == run_id or not run_id
    assert seen["config"].items() >= {"weight_decay": 0.1, "ranks": 1}.items() and "commit" in seen["config"]
    assert seen["summary"].items() >= summary(tmp_path / "seed0").items() and "final_wer" in seen["summary"]
