"""Check this machine, and print what a bug report needs.

    python -m nanoaudio.check [--device cuda]

Each training script makes a short run on its demo, on the device and on the CPU. It passes if its loss falls,
if the two runs end alike, and if its encoder gives on the device what it gives in float64 on the CPU.
"""

import copy
import io
import json
import sys
import tempfile
import traceback
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.collect_env import get_pretty_env_info

from nanoaudio import checkpoints, preprocess
from nanoaudio.console import as_a_command, between, new_parser, say
from nanoaudio.inference import loading
from nanoaudio.nn import hardware, precisions
from nanoaudio.training import trackers

SCRIPTS = {"train_ctc": "speech", "pretrain_ssl": "speech", "train_diffusion": "speech", "train_caption": "music"}
_N_ROWS = 4  # of metrics.jsonl: the first and the last are compared
_LOSS_TOLERANCE = 0.15  # of the first loss: devices draw different random numbers, so their runs part
_ENCODER_TOLERANCE = 0.05  # bf16 keeps under three digits


class Trial(NamedTuple):
    first_loss: float
    last_loss: float
    speed: float  # seconds of audio a second, once warm


# ---- A short run of each script


def _train(script: str, data: Path, out: Path, device: str, n_steps: int) -> Trial:
    flags = f"--device {device} --steps {n_steps} --log-every {n_steps // _N_ROWS} --batch-seconds 8".split()
    import_module(f"nanoaudio.{script}").main(["--data", str(data), "--out", str(out), *flags])
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    losses = [np.nan if row["loss"] is None else row["loss"] for row in rows]
    return Trial(losses[0], losses[-1], max(row["audio_seconds_per_second"] for row in rows))


@torch.no_grad()
def _encoder_error(run: Path, data: Path, device: torch.device) -> tuple[str, float]:
    """The arithmetic that a run used, and the relative error of its encoder's frames in that."""
    saved = checkpoints.load_checkpoint(run / "last.pt")
    precision = saved["settings"]["precision"]
    network = loading.restore_model(saved)
    batch = preprocess.load(data).batch(range(3))
    exact, lengths = copy.deepcopy(network.encoder).double()(batch.audio.double(), batch.lengths)

    precisions.apply(network.to(device), device, precision)
    with hardware.autocast(device, precision):
        frames, _ = network.encoder(batch.audio.to(device), batch.lengths)
    valid = torch.arange(exact.shape[1]) < lengths[:, None]
    return precision, float((frames.cpu() - exact)[valid].norm() / exact[valid].norm())


def _faults(ours: Trial, on_cpu: Trial, encoder_error: float) -> list[str]:
    """Each test also fails for NaN."""
    gap = abs(ours.last_loss - on_cpu.last_loss)
    passed = {
        "the loss did not fall": ours.last_loss < ours.first_loss,
        "the loss is far from the CPU's": gap < _LOSS_TOLERANCE * on_cpu.first_loss,
        "the encoder's output is wrong": encoder_error < _ENCODER_TOLERANCE,
    }
    return [fault for fault, is_sound in passed.items() if not is_sound]


def _try_script(script: str, folder: Path, device: torch.device, n_steps: int) -> tuple[list[str], str]:
    """What is wrong, and what was measured."""
    data = folder / SCRIPTS[script]
    if not data.exists():
        preprocess.prepare(preprocess.demo_arguments(SCRIPTS[script], str(data)))
    trials = {
        kind: _train(script, data, folder / script / kind, kind, n_steps)
        for kind in dict.fromkeys([device.type, "cpu"])
    }
    precision, error = _encoder_error(folder / script / device.type, data, device)
    measured = [
        f"{kind} loss {trial.first_loss:.3f} to {trial.last_loss:.3f} at {trial.speed:.0f} audio-s/s"
        for kind, trial in trials.items()
    ]
    measured.append(f"encoder error {error:.0e} in {precision}")
    return _faults(trials[device.type], trials["cpu"], error), "; ".join(measured)


def check_script(script: str, folder: Path, device: torch.device, n_steps: int) -> bool:
    """Print a line, and after a failure all that the script said. Returns whether it passed."""
    messages = io.StringIO()
    try:
        with redirect_stderr(messages), redirect_stdout(messages):
            faults, measured = _try_script(script, folder, device, n_steps)
    except (Exception, SystemExit):  # finding these is the point
        faults, measured = ["it stopped"], traceback.format_exc()
    verdict = f"FAILED, {' and '.join(faults)}" if faults else "ok"
    print(f"{script}: {verdict}: {measured}", flush=True)
    if faults:
        print(messages.getvalue(), flush=True)
    return not faults


@as_a_command()
def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "mps", "cpu"], help="the device to check")
    parser.add_argument("--steps", type=between(int, _N_ROWS), default=40, help="how many steps each run takes (40)")
    parser.add_argument("--script", choices=list(SCRIPTS), help="check only this training script")
    args = parser.parse_args(argv)

    print(get_pretty_env_info())
    print(f"{hardware.usable_cores()} usable cores, {hardware.memory_bytes() / 1e9:.1f} GB free")
    print(json.dumps(trackers.versions()), flush=True)
    device = hardware.pick_device(args.device)
    say(f"training each script for {args.steps} steps on {device.type}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:  # Windows keeps what is mapped
        scripts = [args.script] if args.script else SCRIPTS
        passed = [check_script(script, Path(name), device, args.steps) for script in scripts]
    if not all(passed):
        sys.exit("error: a check failed; put all that is printed above into a bug report")


if __name__ == "__main__":
    main()
