"""Opening a model that is not as this code writes it."""

import copy
import math
import shutil

import pytest
import torch
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio import checkpoints, infer, models
from nanoaudio.console import InputError

RELEASED = ROOT / "tests/released/v1"
ABSENT = object()


def places(value):
    for key in value if isinstance(value, dict) else ():
        yield value, key
        if key != "weights":
            yield from places(value[key])


@pytest.fixture(scope="module")
def saved():
    models = [torch.load(RELEASED / f"{name}.pt") for name in ("ctc", "ctc-wav2vec2", "diffusion", "caption")]
    return [{key: model[key] for key in ("format", "version", "spec", "weights", "clip_seconds")} for model in models]


@pytest.mark.slow
def test_the_headers_open_as_they_are(saved, tmp_path):
    for model in saved:
        torch.save(model, tmp_path / "same.pt")
        assert infer.load(tmp_path / "same.pt", precision="fp32").network.task == model["spec"]["task"]


@pytest.mark.slow
@settings(max_examples=60)
@given(st.data(), st.sampled_from([ABSENT, None, -1, 0, 3, 10**12, math.nan, "x", [], {}]))
def test_any_header_is_opened_or_refused_by_name(saved, tmp_path, data, value):
    model = copy.deepcopy(saved[data.draw(st.integers(0, len(saved) - 1))])
    choices = list(places(model))
    container, key = choices[data.draw(st.integers(0, len(choices) - 1))]
    container[key] = value
    if value is ABSENT:
        del container[key]
    torch.save(model, tmp_path / "edited.pt")

    def apply(name):
        assert infer.load(name, precision="fp32").window_samples > 0

    for use in apply, models.pretrained_encoder:
        try:
            use(str(tmp_path / "edited.pt"))
        except InputError as error:
            assert "edited.pt" in str(error)


@pytest.mark.parametrize("change, cause", [({"experts": 8}, "experts"), ({"layers": 10**6}, "limit is 1000")])
def test_a_model_of_other_code_is_named_with_what_is_strange(saved, change, cause, tmp_path):
    model = copy.deepcopy(saved[0])
    model["spec"]["encoder"] |= change
    torch.save(model, tmp_path / "theirs.pt")
    with pytest.raises(InputError, match=f"theirs.pt: .*{cause}.*the code that wrote it"):
        infer.load(tmp_path / "theirs.pt")


def test_no_other_file_shadows_a_runs_best(tmp_path):
    shutil.copy(RELEASED / "ctc.pt", tmp_path / "best.pt")
    (tmp_path / "config.json").write_text('{"model_type": "wav2vec2"}')
    assert checkpoints.load_checkpoint(tmp_path)["spec"]["encoder"]["kind"] == "conformer"
