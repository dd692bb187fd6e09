"""The branches for Windows, macOS and GPUs, with the platform faked. They do not show that those machines agree."""

import math
import multiprocessing
import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
import torch
from helpers import lay_out

from nanoaudio import storage
from nanoaudio.console import InputError
from nanoaudio.inference import outputs
from nanoaudio.nn import hardware
from nanoaudio.training import launching, ranks, trackers
from nanoaudio.training.settings import RunConfig


def pretend(monkeypatch, module, platform):
    """For one of our modules only: libraries would go looking for that platform's files."""
    monkeypatch.setattr(module, "sys", SimpleNamespace(platform=platform, exit=sys.exit))


@pytest.mark.parametrize("platform, n_terminated", [("win32", 0), ("darwin", 1)])
def test_ctrl_c_does_not_kill_the_ranks_on_windows(platform, n_terminated, monkeypatch):
    terminated = []
    child = SimpleNamespace(terminate=lambda: terminated.append(1))
    pretend(monkeypatch, ranks, platform)
    monkeypatch.setattr(multiprocessing, "active_children", lambda: [child])

    def join(grace_period):
        signal.raise_signal(signal.SIGINT)
        raise torch.multiprocessing.ProcessExitedException("", 0, 0, exit_code=130)

    with pytest.raises(SystemExit, match="130"), ranks.Supervisor(print, 1) as supervisor:
        supervisor.wait(SimpleNamespace(join=join))
    assert len(terminated) == n_terminated


def test_windows_has_ctrl_break_and_no_hang_up(monkeypatch):
    stand_in = signal.SIGABRT
    monkeypatch.delattr(signal, "SIGHUP", raising=False)
    monkeypatch.setattr(signal, "SIGBREAK", stand_in, raising=False)
    with ExitStack() as cleanup:
        ranks.handle_stop_signals(print, cleanup)
        assert signal.getsignal(stand_in) is print
    assert signal.getsignal(stand_in) is not print


@pytest.mark.parametrize("has_nccl, backend", [(False, "gloo"), (True, "cpu:gloo,cuda:nccl")])
def test_gpus_talk_through_gloo_where_there_is_no_nccl(has_nccl, backend, monkeypatch):
    monkeypatch.setattr(launching, "_device_of_rank", lambda *args, **kwargs: torch.device("cuda"))
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda chosen, **group: sys.exit(chosen))
    with pytest.raises(SystemExit, match=f"^{backend}$"):
        launching.run_rank(print, RunConfig(), 0, rank=0)


@pytest.mark.parametrize(
    "driver_works, capability, n_ranks, advice",
    [(True, (8, 9), 4, ""), (True, (13, 0), 4, ""), (False, (8, 9), 1, "update the driver"), (True, (7, 0), 1, "12.6")],
)
def test_gpus_that_torch_cannot_use_get_no_ranks(driver_works, capability, n_ranks, advice, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "cuda_works", hardware.cuda_works.__wrapped__)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: driver_works)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "compute_120"])
    assert launching.default_ranks("auto") == n_ranks
    messages = capsys.readouterr().err
    assert advice in messages if advice else not messages


def test_a_macs_gpu_is_asked_for_and_takes_one_process_and_small_batches(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.pick_device("auto").type == "cpu"
    assert hardware.batch_seconds(hardware.pick_device("mps")) == hardware.batch_seconds(torch.device("cpu"))
    with pytest.raises(InputError, match="one process"):
        launching._device_of_rank("mps", 0, in_group=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("platform, permanent, mapped", [("win32", 0, False), ("win32", 1, True), ("darwin", 0, True)])
def test_windows_maps_no_file_that_may_be_replaced(platform, permanent, mapped, tmp_path, monkeypatch):
    pretend(monkeypatch, storage, platform)
    storage.save_tensors(tmp_path / "best.pt", "checkpoint", 1, {"x": torch.ones(9)})
    content = storage.load_tensors(tmp_path / "best.pt", "checkpoint", 1, "", permanent=permanent)
    assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == mapped and content["x"].sum() == 9


def test_windows_waits_for_a_file_that_is_open_elsewhere(tmp_path, monkeypatch):
    waits, rename = [], os.replace

    def refusing(partial, path):
        if len(waits) < 2 or path.name == "held":
            raise PermissionError(13, "Access is denied")
        rename(partial, path)

    pretend(monkeypatch, storage, "win32")
    monkeypatch.setattr(time, "sleep", waits.append)
    monkeypatch.setattr(os, "replace", refusing)
    with storage.replacing(tmp_path / "scanned") as file:
        file.write(b"whole")
    with pytest.raises(InputError, match="close any program"), storage.replacing(tmp_path / "held"):
        pass
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"whole"]


def test_audio_is_copied_beside_a_textgrid_on_another_drive(tmp_path, monkeypatch):
    lay_out(tmp_path, {"in/a.wav": None, "out/a.TextGrid": ""})
    monkeypatch.setattr(os.path, "relpath", lambda *_: PureWindowsPath("C:/in").relative_to("D:/out"))
    outputs.link_audio(tmp_path / "in/a.wav", tmp_path / "out/a.wav")
    assert (tmp_path / "out/a.wav").read_bytes() == (tmp_path / "in/a.wav").read_bytes()


def test_peak_memory_is_in_megabytes_everywhere(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "getrusage", lambda _: SimpleNamespace(ru_maxrss=2**20))
    peaks = {}
    for platform in "linux", "darwin", "win32":
        pretend(monkeypatch, trackers, platform)
        peaks[platform] = trackers.peak_memory_mb()
    assert peaks["linux"] == 1024 and peaks["darwin"] == 1 and math.isnan(peaks["win32"])


def test_a_machine_with_no_proc_and_no_affinity_is_described(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(hardware, "_read", lambda path: "")
    assert hardware.usable_cores() == os.cpu_count()
    assert 0 < hardware.memory_bytes() < math.inf
