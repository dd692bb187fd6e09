import os
import signal

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "")  # bit-exact results need the CPU
os.environ.pop("WAN", None)
os.environ.pop("NANOAUDIO_CACHE_GB", None)

import no_curves  # noqa: E402, F401
import numpy as np  # noqa: E402
import pytest  # noqa: E402
import soundfile  # noqa: E402
import torch  # noqa: E402
from helpers import WORDS, beeps, train  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from nanoaudio import models, preprocess  # noqa: E402

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SLOW_FILES = {
    "test_run",
    "test_package",
    "test_export",
    "test_train_diffusion",
    "test_feature_cache",
    "test_flags",
    "test_released",
}


def pytest_collection_modifyitems(items):
    """Slow files go first, or one worker would still be in one of them when the other has finished."""
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["NANOAUDIO_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def forget_the_hacks(monkeypatch):
    for table in "ENCODERS", "NETWORKS", "PRESETS":
        monkeypatch.setattr(models, table, dict(getattr(models, table)))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Forty clips in a language of beeps, with a table of transcripts and one of captions."""
    folder, rng = tmp_path_factory.mktemp("corpus"), np.random.default_rng(0)
    speech, captions = ["audio,text,speaker"], ["audio,caption_1,caption_2"]
    for i in range(40):
        text = " ".join(rng.choice(WORDS, rng.integers(1, 4)))
        soundfile.write(folder / f"{i}.wav", beeps(text, seed=i), 16_000)
        speech.append(f"{i}.wav,{text},s{i % 8}")
        captions.append(f"{i}.wav,it starts with {text.split()[0]},first comes {text.split()[0]}")
    (folder / "speech.csv").write_text("\n".join(speech))
    (folder / "captions.csv").write_text("\n".join(captions))
    return folder


@pytest.fixture(scope="session")
def blobs(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blobs")
    for name in "speech", "captions":
        preprocess.main([str(corpus / f"{name}.csv"), "--out", str(folder / name)])
    return folder


@pytest.fixture(scope="session")
def ctc_run(corpus, tmp_path_factory):
    """A recogniser that has learned the beeps, and that a pause before or after them says nothing."""
    folder, rng = tmp_path_factory.mktemp("pauses"), np.random.default_rng(1)
    rows = ["audio,text,split"]
    for i in range(24):
        text = " ".join(rng.choice(WORDS, rng.integers(1, 4)))
        before, after = (rng.normal(0, rng.choice([0, 0.001]), rng.integers(8_000)) for _ in range(2))
        soundfile.write(folder / f"{i}.wav", np.concatenate([before, beeps(text, seed=i), after]), 16_000)
        rows.append(f"{i}.wav,{text},train")
    (folder / "pauses.csv").write_text("\n".join(rows))
    preprocess.main([str(corpus / "speech.csv"), str(folder / "pauses.csv"), "--out", str(folder / "speech")])
    run = train("train_ctc", folder, tmp_path_factory.mktemp("ctc"), "--steps 200 --val-every 200 --warp 0")
    (run / "lm.pt").unlink()  # whether it helps may depend on the CPU
    (run / "early.pt").unlink()  # and so may how well it spells
    return run
