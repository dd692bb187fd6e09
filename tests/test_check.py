"""The command that checks a machine."""

import pytest
import torch

from nanoaudio import check, train_ctc
from nanoaudio.nn import precisions

QUICK = "--script train_ctc --steps 8 --device cpu".split()


@pytest.mark.slow
def test_a_sound_machine_passes(capsys):
    check.main(QUICK)
    report = capsys.readouterr().out
    assert torch.__version__ in report
    assert "train_ctc: ok: cpu loss" in report


@pytest.fixture(autouse=True)
def quick_description(request, monkeypatch):
    if "sound_machine" not in request.node.name:
        monkeypatch.setattr(check, "get_pretty_env_info", str)


@pytest.mark.slow
def test_wrong_arithmetic_is_found(monkeypatch, capsys):
    def break_products(network, device, precision):
        network.encoder.project.register_forward_hook(lambda layer, inputs, output: output.flip(-1))
        return precision

    monkeypatch.setattr(precisions, "apply", break_products)
    with pytest.raises(SystemExit, match="a check failed"):
        check.main(QUICK)
    assert "the encoder's output is wrong" in capsys.readouterr().out


@pytest.mark.slow
def test_a_crash_is_reported_with_what_led_to_it(monkeypatch, capsys):
    monkeypatch.setattr(train_ctc, "ctc_loss", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match="a check failed"):
        check.main(QUICK)
    report = capsys.readouterr().out
    assert "ZeroDivisionError" in report and "parameters in fp32" in report


@pytest.mark.parametrize("last_loss, fault", [(3.9, "far from the CPU's"), (float("nan"), "did not fall")])
def test_a_device_that_learns_less_than_the_cpu_fails(last_loss, fault):
    assert fault in check._faults(check.Trial(4, last_loss, 100), check.Trial(4, 1, 10), encoder_error=0)[0]
