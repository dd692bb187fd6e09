"""What the machine offers, and the arithmetic and threads that follow from it. Capabilities are faked."""

import ctypes
import os
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_run, train

from nanoaudio import checkpoints, models
from nanoaudio.nn import crowding, hardware, int8_product, kernels, precisions

CPU = torch.device("cpu")
SKYLAKE = {"cpu_name": "Intel Xeon", "avx2": True, "avx512_f": True}
SAPPHIRE_RAPIDS = SKYLAKE | {"amx_bf16": True}
ZEN_3 = {"cpu_name": "AMD EPYC", "avx2": True}
ZEN_5 = ZEN_3 | {"avx512_f": True, "avx512_bf16": True}
ARM = {"cpu_name": "Neoverse"}


@pytest.fixture
def fake_cpu(monkeypatch):
    return lambda capabilities: monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


def width(preset):
    with checkpoints.uninitialised():
        return precisions.width_of(models.build_encoder(preset).parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    "cpu, training, applying",
    [
        (SKYLAKE, "fp32", "int8"),
        (SAPPHIRE_RAPIDS, "bf16", "int8"),
        (ZEN_3, "fp32", "int8"),
        (ZEN_5, "bf16", "int8"),
        (ARM, "fp32", "fp32"),
    ],
)
def test_the_arithmetic_follows_the_cpu_and_the_size(cpu, training, applying, fake_cpu, monkeypatch):
    fake_cpu(cpu)
    monkeypatch.setattr(int8_product, "is_available", lambda: True)
    large, small = width("wav2vec2-base"), width("conformer-tiny")
    assert (precisions.for_training(CPU, large), precisions.for_applying(CPU, large)) == (training, applying)
    assert (precisions.for_training(CPU, small), precisions.for_applying(CPU, small)) == ("fp32", "fp32")


@pytest.mark.parametrize("cpu", [ZEN_3, ZEN_5, SKYLAKE])
def test_only_amd_with_avx512_multiplies_through_onednn(cpu, fake_cpu):
    fake_cpu(cpu)
    network = torch.nn.Sequential(torch.nn.Linear(4, 4))
    how = precisions.apply(network, CPU, "fp32")
    assert cpu["cpu_name"] in how
    expected = cpu is ZEN_5 and torch.backends.mkldnn.is_available()
    assert isinstance(network[0], kernels.OnednnLinear) == expected


@pytest.mark.slow
def test_a_run_keeps_its_arithmetic_on_another_cpu_and_resumes_exactly(fake_cpu, blobs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(precisions, "_BF16_FROM_WIDTH", 0)
    fake_cpu(SAPPHIRE_RAPIDS)
    whole = train("train_ctc", blobs, tmp_path / "whole", "--steps 4 --val-every 2 --keep 2")
    assert capsys.readouterr().err.count("parameters in bf16 on") == 1

    fake_cpu(SKYLAKE)
    flags = f"--steps 4 --val-every 2 --keep 2 --resume {whole}/step-00000002.pt"
    assert_same_run(train("train_ctc", blobs, tmp_path / "resumed", flags), whole)

    fake_cpu(SAPPHIRE_RAPIDS)
    train("train_ctc", blobs, tmp_path / "exact", "--steps 1 --precision fp32")
    assert "parameters in fp32 on" in capsys.readouterr().err


@pytest.mark.parametrize(
    "files, cores",
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "300000 100000\n"}, 3),
        ({"cpu.max": "20000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_threads_stay_within_affinity_and_quota(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS")
    threads = [32]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(crowding, "watch", lambda: None)
    hardware.tune_process()
    assert threads[-1] == cores


def test_a_container_limits_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert hardware.memory_bytes() > 1e6
    (tmp_path / "memory.max").write_text("1000000\n")
    assert hardware.memory_bytes() == 1e6


def test_threads_sleep_for_longer_while_the_cores_stay_crowded(monkeypatch):
    events = []

    @contextmanager
    def sleeping_waits():
        events.append("sleep")
        yield
        events.append("spin")

    monkeypatch.setattr(crowding, "sleeping_waits", sleeping_waits)
    monkeypatch.setattr(crowding, "time", SimpleNamespace(sleep=events.append))
    crowding._respond_to(iter([False, *[True] * 6, False, True]))
    assert events == [event for seconds in (1, 2, 4, 8, 16, 16, 1) for event in ("sleep", seconds, "spin")]


@pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "GOMP_parallel"), reason="needs GNU OpenMP"
)
def test_sleeping_waits_hold_a_spare_team_of_threads():
    n_before = len(os.listdir("/proc/self/task"))
    deadline = time.monotonic() + 60
    with crowding.sleeping_waits():
        while len(os.listdir("/proc/self/task")) <= n_before + len(os.sched_getaffinity(0)):
            assert time.monotonic() < deadline
            time.sleep(0.01)
