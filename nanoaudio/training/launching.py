"""From a command line to train(run, cfg) in every rank."""

import gc
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from nanoaudio.console import InputError, is_out_of_memory
from nanoaudio.nn import hardware
from nanoaudio.training import runfolder
from nanoaudio.training.run import Run
from nanoaudio.training.settings import RunConfig

Train = Callable[[Run, Any], None]


def is_under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def default_ranks(device: str) -> int:
    """One for each usable GPU."""
    return torch.cuda.device_count() if device in ("auto", "cuda") and hardware.cuda_works() else 1


def _keep_earlier_choices(cfg: RunConfig, device: torch.device) -> None:
    """What a run chose to suit the machine and the moment, it keeps when it resumes."""
    earlier = runfolder.earlier_settings(cfg)
    if cfg.minutes and earlier.get("minutes") == cfg.minutes:
        cfg.steps = earlier["steps"]
    cfg.use_defaults({name: earlier.get(name) for name in cfg.named("kept")}, "as the run began")
    if earlier.get("device_type") == device.type:
        for name in "precision", "cache_precision":
            if getattr(cfg, name) == "auto":
                setattr(cfg, name, earlier[name])


def join_torchrun(train: Train, cfg: RunConfig) -> None:
    store, rank, world = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(attempt, store)  # or a restart would find the addresses of dead ranks
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    run_rank(train, cfg, local_rank, store=store, rank=rank, world_size=world)


def _device_of_rank(name: str, local_rank: int, in_group: bool) -> torch.device:
    if in_group and name == "mps":
        raise InputError("--device mps runs one process; leave out --nprocs and torchrun, or use --device cpu")
    return hardware.pick_device(name, local_rank)


def run_rank(train: Train, cfg: RunConfig, local_rank: int, **group: Any) -> None:
    """Join the process group if there is one, and train."""
    hardware.tune_process(from_scratch=not cfg.init)
    device = _device_of_rank(cfg.device, local_rank, in_group=bool(group))
    if group:
        # Only a small copy, for a weight whose gradient has a dimension of size 1 in another place.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, **group)
    _train_to_the_end(train, cfg, device)
    if group:
        # DDP must go before its group. As the last owner, it would hold the GIL and wait for threads that need it.
        gc.collect()
        dist.destroy_process_group()


def _train_to_the_end(train: Train, cfg: RunConfig, device: torch.device) -> None:
    with ExitStack() as cleanup:
        try:
            _keep_earlier_choices(cfg, device)
            train(Run(cfg, device, cleanup), cfg)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"out of memory; lower --batch-seconds (now {cfg.batch_seconds}), or keep it and raise --accumulate "
                "or add --recompute. If the weights alone fill a GPU, give --device cpu"
            ) from error
