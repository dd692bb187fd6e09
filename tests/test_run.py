"""Resuming, stopping, faults and ranks."""

import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import weakref
from contextlib import nullcontext, redirect_stderr
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SCRIPTS, arguments, assert_same_run, contents, metrics, start, stop_at, train, weights
from no_curves import real_curves

from nanoaudio import checkpoints, models, plots, preprocess, train_ctc
from nanoaudio.training import optimisers

pytestmark = pytest.mark.slow

SHORT = "--steps 12 --val-every 4 --log-every 3 --batch-seconds 2.5"
STILL = "--speed 0 --warp 0 --time-mask 0 --channel-mask 0 --join 0 --dropout 0 --optimizer sgd --steps 3"
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ranks_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [int(pid) for pid in children if b"resource_tracker" not in Path(f"/proc/{pid}/cmdline").read_bytes()]


@pytest.fixture(autouse=True)
def quick_ranks(monkeypatch):
    """Fork ranks from a server that has imported torch already. Tests that run a script as a process spawn for real."""
    torch.multiprocessing.set_forkserver_preload(["torch._dynamo", "torchaudio", "no_curves"])
    monkeypatch.setattr(
        "torch.multiprocessing.spawn", partial(torch.multiprocessing.start_processes, start_method="forkserver")
    )


@pytest.fixture(scope="module")
def finished(blobs, tmp_path_factory):
    return train("train_ctc", blobs, tmp_path_factory.mktemp("finished"), f"{SHORT} --keep 2")


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize("script, optimizer", [*((script, "adamw") for script in SCRIPTS), ("train_ctc", "muon")])
def test_resume_is_exact(script, optimizer, blobs, tmp_path, monkeypatch):
    flags = f"{SHORT} --schedule plateau --plateau-patience 1 --lr 1e-4 --optimizer {optimizer}"
    train(script, blobs, tmp_path / "whole", flags)
    stop_at(monkeypatch, 5)
    with pytest.raises(SystemExit, match="143"):
        train(script, blobs, tmp_path / "broken", flags)
    assert checkpoints.load_checkpoint(tmp_path / "broken/last.pt")["state"]["step"] == 5
    assert_same_run(train(script, blobs, tmp_path / "broken", flags), tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "broken", "best.pt"), weights(tmp_path / "whole", "best.pt"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_resume_is_exact_with_two_ranks(script, blobs, tmp_path):
    flags = "--steps 4 --val-every 2 --nprocs 2 --keep 2 --accumulate 2" + " --shard-optimizer" * ("ssl" in script)
    train(script, blobs, tmp_path / "whole", flags)
    train(script, blobs, tmp_path / "branch", f"{flags} --resume {tmp_path}/whole/step-00000002.pt")
    assert_same_run(tmp_path / "branch", tmp_path / "whole")
    assert len({checkpoints.load_checkpoint(out / "last.pt")["state"]["tracker_id"] for out in tmp_path.iterdir()}) == 2


@linux
def test_a_run_is_freed_before_its_process_group(blobs, tmp_path, monkeypatch):
    """In the other order, a rank now and then hangs as it ends."""
    runs, alive = [], []
    real_train, real_destroy = train_ctc.train, torch.distributed.destroy_process_group

    def watched(run, cfg):
        runs.append(weakref.ref(run))
        run.cycle = run
        real_train(run, cfg)

    def destroy():
        alive.append(runs[0]() is not None)
        real_destroy()

    monkeypatch.setattr(train_ctc, "train", watched)
    monkeypatch.setattr("torch.distributed.destroy_process_group", destroy)
    monkeypatch.setattr("torch.distributed.rendezvous", lambda _: iter([(torch.distributed.HashStore(), 0, 1)]))
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    train("train_ctc", blobs, tmp_path, "--steps 1")
    assert alive == [False]


def test_loss_scale_carries_over(blobs, tmp_path, monkeypatch):
    flags = "--steps 4 --precision fp16 --batch-seconds 0.5 --model wav2letter-tiny"
    stop_at(monkeypatch, 2)
    with pytest.raises(SystemExit, match="143"):
        train("train_ctc", blobs, tmp_path, flags)
    saved = checkpoints.load_checkpoint(train("train_ctc", blobs, tmp_path, flags) / "last.pt")
    assert saved["scaler"]["scale"] == 2**16 / 2 ** int(saved["state"]["skipped"]) < 2**16


def test_finished_run_changes_nothing(run, blobs, capsys):
    before = {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in run.glob("[!.]*")}
    train("train_ctc", blobs, run, SHORT)
    assert "has finished" in capsys.readouterr().err
    assert before == {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in run.glob("[!.]*")}
    assert sorted(file.name for file in run.glob("step-*")) == ["step-00000008.pt", "step-00000012.pt"]


def test_new_settings_rebuild_the_schedule(run, blobs, tmp_path, capsys):
    flags = f"{SHORT} --steps 18 --val-every 6 --lr 0.01"
    resumed = metrics(train("train_ctc", blobs, run, flags))
    assert "no longer exact: steps 12 -> 18, lr 0.003 -> 0.01" in capsys.readouterr().err
    fresh = metrics(train("train_ctc", blobs, tmp_path / "fresh", flags))
    assert [row["lr"] for row in resumed[-2:]] == [row["lr"] for row in fresh[-2:]]


def test_other_data_or_architecture_is_refused(run, blobs, corpus, tmp_path):
    with pytest.raises(SystemExit, match="another architecture.*conformer -> wav2letter"):
        train("train_ctc", blobs, run, "--model wav2letter-tiny")
    with pytest.raises(SystemExit, match="task ctc -> ssl"):
        train("pretrain_ssl", blobs, run)
    preprocess.main([str(corpus / "speech.csv"), "--out", str(tmp_path / "speech"), "--val-fraction", "0.3"])
    with pytest.raises(SystemExit, match="other data"):
        train("train_ctc", tmp_path, run)


@pytest.mark.parametrize("flags", ["", "--init {out}", "--resume {finished}/step-00000008.pt"])
def test_a_trained_model_is_replaced_only_on_request(flags, finished, blobs, tmp_path):
    shutil.copy(finished / "best.pt", tmp_path)
    before = contents(tmp_path)
    flags = f"{SHORT} --steps 9 " + flags.format(out=tmp_path, finished=finished)
    with pytest.raises(SystemExit, match="best.pt is a trained model"):
        train("train_ctc", blobs, tmp_path, flags)
    assert contents(tmp_path) == before
    assert metrics(train("train_ctc", blobs, tmp_path, f"{flags} --overwrite"))[-1]["step"] == 9


def test_a_branch_does_not_replace_another_run(run, finished, blobs, tmp_path):
    flags = f"{SHORT} --resume {finished}/step-00000008.pt"
    with pytest.raises(SystemExit, match="is a trained model"):
        train("train_ctc", blobs, run, flags)
    for steps in 9, 10:  # but it does go on in its own folder
        assert metrics(train("train_ctc", blobs, tmp_path / "branch", f"{flags} --steps {steps}"))[-1]["step"] == steps


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "curves.png"])
@pytest.mark.parametrize("resuming", [False, True])
def test_the_users_own_files_outlive_a_run(name, resuming, finished, blobs, tmp_path):
    (tmp_path / name).write_text("# mine\n")
    if resuming:
        shutil.copy(finished / "last.pt", tmp_path)
    if resuming and name == "config.yaml":
        assert metrics(train("train_ctc", blobs, tmp_path, "--steps 13"))[-1]["step"] == 13
    else:
        with pytest.raises(SystemExit, match=f"{name} would be overwritten"):
            train("train_ctc", blobs, tmp_path, "--steps 13")
    assert (tmp_path / name).read_text() == "# mine\n"


def test_a_run_that_lost_its_hidden_files_is_still_ours(run, blobs):
    (run / ".nanoaudio-outputs").unlink()
    assert metrics(train("train_ctc", blobs, run, "--steps 13"))[-1]["step"] == 13


def test_a_first_save_that_was_cut_short_is_no_trained_model(blobs, tmp_path, monkeypatch):
    write = checkpoints.write
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checkpoints, "write", lambda path, saved: 1 / 0 if path.name == "last.pt" else write(path, saved))
        train("train_ctc", blobs, tmp_path, "--steps 1")
    assert (tmp_path / "best.pt").exists() and (train("train_ctc", blobs, tmp_path, "--steps 1") / "last.pt").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGHUP")
@pytest.mark.parametrize("under_nohup", [False, True])
def test_a_hang_up_saves_although_the_terminal_has_gone(under_nohup, blobs, tmp_path, monkeypatch):
    stop_at(monkeypatch, 2, signal.SIGHUP)
    reader, writer = os.pipe()
    os.close(reader)
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN if under_nohup else signal.default_int_handler)
    try:
        with open(writer, "w") as gone, redirect_stderr(gone):
            with nullcontext() if under_nohup else pytest.raises(SystemExit, match="129"):
                train("train_ctc", blobs, tmp_path, "--steps 3 --val-every 2")
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert checkpoints.load_checkpoint(tmp_path / "last.pt")["state"]["step"] == (3 if under_nohup else 2)


def test_a_run_draws_its_curves(run, blobs, monkeypatch):
    monkeypatch.setattr(plots, "curves", real_curves)
    assert (train("train_ctc", blobs, run, "--steps 13") / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_picture_that_cannot_be_written_stops_nothing(run, blobs, capsys):
    (run / "curves.png").unlink()
    (run / "curves.png").mkdir()
    assert metrics(train("train_ctc", blobs, run, "--steps 13"))[-1]["step"] == 13
    assert "curves.png: could not be written" in capsys.readouterr().err


def test_full_disk_keeps_the_last_checkpoint(run, blobs, monkeypatch):
    def fill_up(_, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_up)
    with pytest.raises(SystemExit, match="No space left"):
        train("train_ctc", blobs, run, "--steps 13")
    assert checkpoints.load_checkpoint(run / "last.pt")["state"]["step"] == 12 and not list(run.glob("*.partial"))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_checkpoints_are_named_and_never_run(run, blobs, finished):
    good, path = (run / "last.pt").read_bytes(), run / "last.pt"
    middle = good.index(weights(run)["encoder.project.weight"].numpy().tobytes()[:64])
    faults = {
        "damaged": [
            lambda: path.write_bytes(good[:middle]),
            lambda: path.write_bytes(good[:middle] + b"oops" + good[middle + 4 :]),
        ],
        "not a nanoaudio checkpoint": [lambda: torch.save({"a": 1}, path), lambda: torch.save(Trap(run / "ran"), path)],
        "newer": [lambda: torch.save({"format": "nanoaudio checkpoint", "version": 99}, path)],
    }
    for message, writers in faults.items():
        for write in writers:
            write()
            with pytest.raises(SystemExit, match=f"last.pt: .*{message}"):
                train("train_ctc", blobs, run, SHORT)
    assert not (run / "ran").exists()
    assert_same_run(train("train_ctc", blobs, run, f"{SHORT} --resume {run}/step-00000008.pt"), finished)


@pytest.mark.parametrize("batch_seconds", [4, 0.1])  # the second leaves one rank with no clip
def test_ranks_and_accumulation_give_one_update(batch_seconds, blobs, tmp_path):
    variants = {"one": "", "pieces": "--accumulate 3", "ranks": "--nprocs 2"}
    for name, flags in variants.items():
        train("train_ctc", blobs, tmp_path / name, f"{STILL} --batch-seconds {batch_seconds} {flags}")
    for name in "pieces", "ranks":
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "one"), atol=1e-4, rtol=0)
        assert metrics(tmp_path / name)[-1] == pytest.approx(metrics(tmp_path / "one")[-1], rel=1e-3)


def train_and_note_the_optimisers_share(run, cfg):
    train_ctc.train(run, cfg)
    n_held = len(optimisers._local(run._optimizer).state)
    Path(cfg.out, f"share-{run.rank}").write_text(str(n_held / len(list(run._model.parameters()))))


def test_a_sharded_optimiser_is_divided_among_the_ranks(blobs, tmp_path):
    flags = arguments("train_ctc", blobs, tmp_path, "--steps 2 --nprocs 2 --shard-optimizer")
    models.launch(train_and_note_the_optimisers_share, train_ctc.Config, "", flags)
    shares = [float(file.read_text()) for file in tmp_path.glob("share-*")]
    assert max(shares) < 0.8
    assert sum(shares) == pytest.approx(1)


def calibrate_apart_and_note_the_result(run, cfg):
    ids = run.data.split("train")
    model = train_ctc.build(run, cfg, ids)
    model.register_buffer("calibrated", torch.full([2], 7.0 + run.rank))
    run.plan(ids, epochs=1, min_steps=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nanoaudio.nn.precisions.for_training", lambda *_: ["bf16", "fp32"][run.rank])
        run.place(model)
    run.across_ranks(train_ctc.ctc_loss)
    Path(cfg.out, str(run.rank)).write_text(f"{model.calibrated.tolist()} {cfg.precision}")


def test_unlike_ranks_share_one_calibration_and_precision(blobs, tmp_path):
    flags = arguments("train_ctc", blobs, tmp_path, "--nprocs 2")
    models.launch(calibrate_apart_and_note_the_result, train_ctc.Config, "", flags)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["[7.0, 7.0] fp32"] * 2


def poisoned_train(run, cfg):
    """train_ctc, but the last rank's loss is NaN at step 1."""
    backward = run.backward

    def poisoned(loss, count, **logged):
        backward(loss * torch.nan if (run.rank, run.history.step) == (1, 1) else loss, count, **logged)

    run.backward = poisoned
    train_ctc.train(run, cfg)


def test_one_ranks_nan_is_skipped_by_all(blobs, tmp_path):
    flags = arguments("train_ctc", blobs, tmp_path, "--steps 4 --log-every 1 --nprocs 2")
    models.launch(poisoned_train, train_ctc.Config, "", flags)
    assert [row["skipped"] for row in metrics(tmp_path)] == [0, 1, 1, 1]
    assert all(w.isfinite().all() for w in weights(tmp_path).values())


@pytest.mark.parametrize("script", ["train_ctc", "train_caption"])
def test_divergence_stops_with_advice_and_saves_no_poison(script, blobs, tmp_path):
    good = {key: w.clone() for key, w in weights(train(script, blobs, tmp_path, "--steps 2")).items()}
    with pytest.raises(SystemExit, match="lower --lr"):
        train(script, blobs, tmp_path, "--steps 60 --lr 1e30 --val-every 5 --batch-seconds 1")
    torch.testing.assert_close(weights(tmp_path), good)


def test_out_of_memory_names_the_flag(blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(train_ctc, "ctc_loss", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match="out of memory; lower --batch-seconds"):
        train("train_ctc", blobs, tmp_path)


def test_early_stopping_and_blank_advice(blobs, tmp_path, monkeypatch, capsys):
    emit = models.CTC.emit
    monkeypatch.setattr(models.CTC, "emit", lambda self, x: (0 * emit(self, x) + torch.eye(6)[0]).log_softmax(2))
    flags = "--steps 400 --val-every 100 --patience 2 --batch-seconds 0.1 --model wav2vec2-tiny --freeze-layers 4"
    assert metrics(train("train_ctc", blobs, tmp_path, flags))[-1]["step"] == 300
    messages = capsys.readouterr().err
    assert "stopped early" in messages
    assert messages.count("still blank") == 1  # a sound run may be blank at step 200


@linux
def test_signals_deaths_and_a_second_job(blobs, tmp_path):
    flags = "--steps 100000 --log-every 1 --nprocs 2"
    log = tmp_path / "metrics.jsonl"
    for send, status in [
        (lambda job, _: job.terminate(), 143),
        (lambda job, _: os.killpg(job.pid, signal.SIGINT), 130),
        (lambda _, ranks: os.kill(ranks[1], signal.SIGKILL), 1),
    ]:
        size = log.stat().st_size if log.exists() else 0
        job = start("train_ctc", blobs, tmp_path, flags)
        try:
            wait_for(lambda size=size: log.exists() and log.stat().st_size > size, job)
            with pytest.raises(SystemExit, match="another job"):
                train("train_ctc", blobs, tmp_path)
            send(job, ranks := ranks_of(job))
            messages = job.communicate(timeout=60)[1]
        finally:
            job.kill()
        assert job.returncode == status and "Traceback" not in messages, messages
        assert not any(os.path.exists(f"/proc/{pid}") for pid in ranks)
        if status == 1:
            assert "rank 1 was killed by SIGKILL" in messages
        else:
            assert checkpoints.load_checkpoint(tmp_path / "last.pt")["state"]["step"] == metrics(tmp_path)[-1]["step"]


@linux
def test_two_nodes_with_their_own_folders_survive_a_killed_worker(blobs, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags, nodes = "--steps 30 --val-every 5", []
    for node in range(2):
        launcher = (
            f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
        )
        command = [sys.executable, *launcher.split(), "--max-restarts", "2", ROOT / "train_ctc.py"]
        command += arguments("train_ctc", blobs, tmp_path / str(node), flags)
        nodes.append(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
        )
    try:
        wait_for((tmp_path / "1/last.pt").exists, nodes[1])
        os.kill(ranks_of(nodes[1])[0], signal.SIGKILL)
        messages = [node.communicate(timeout=120)[1] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0] and "resuming" in messages[0], messages
    assert_same_run(tmp_path / "0", train("train_ctc", blobs, tmp_path / "whole", f"{flags} --nprocs 2"))


def test_wandb_offline_keeps_its_run_and_tensorboard_gets_scalars(blobs, tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WAN", "1")
    for steps in 2, 3:
        train("train_ctc", blobs, tmp_path, f"--steps {steps} --tensorboard")
    wandb.teardown()
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in logs}) == 1 and all(b"val_wer" in file.read_bytes() for file in logs)
    assert [event.step for event in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")] == [2, 3]


def test_wandb_failure_only_warns(blobs, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WAN", "1")
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    assert metrics(train("train_ctc", blobs, tmp_path, "--steps 2"))[-1]["step"] == 2
    assert "wandb failed" in capsys.readouterr().err


def test_a_script_that_never_validates_saves_at_its_end(blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(models.Run, "due", lambda *_: False)
    run = train("train_ctc", blobs, tmp_path, "--steps 3")
    assert checkpoints.load_checkpoint(run / "last.pt")["state"]["step"] == 3


def train_with_state_of_its_own(run, cfg):
    """A researcher's script: a moving average, a second optimiser, a tensor and a dictionary."""
    ids = run.data.split("train")
    model = train_ctc.build(run, cfg, ids)
    run.plan(ids, epochs=1, min_steps=1)
    run.place(model)
    optimizer = models.build_optimizer(model.encoder, cfg)
    head_optimizer = torch.optim.Adam(model.head.parameters())
    average = torch.optim.swa_utils.AveragedModel(model.head)
    norms, notes = torch.zeros(()), {"clips": 0}
    run.resume(optimizer, head_optimizer=head_optimizer, average=average, norms=norms, notes=notes)
    for step in run.steps():
        model.zero_grad()
        for batch in run.batches(step):
            labels = [model.vocab.encode(text) for text in batch.texts]
            run.backward(models.summed_ctc(*model(batch.audio, batch.lengths), labels), 1)
            notes["clips"] += len(labels)
        run.average_gradients()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        head_optimizer.step()
        average.update_parameters(model.head)
        norms += grad_norm
        run.end_step(grad_norm)
        if run.save_due:
            run.save()


def test_a_scripts_own_state_is_saved_and_resumed(blobs, tmp_path, monkeypatch):
    def launch(name):
        flags = arguments("train_ctc", blobs, tmp_path / name, "--steps 4 --batch-seconds 1")
        models.launch(train_with_state_of_its_own, train_ctc.Config, "", flags)
        own = checkpoints.load_checkpoint(tmp_path / name / "last.pt")["own"]
        return own | {"head_optimizer": own["head_optimizer"]["state"]}

    whole = launch("whole")
    stop_at(monkeypatch, 2)
    with pytest.raises(SystemExit, match="143"):
        launch("broken")
    torch.testing.assert_close(launch("broken"), whole, atol=0, rtol=0)
    assert whole["average"]["n_averaged"] == 4
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
