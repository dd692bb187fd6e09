"""The flags that steer decoding have their effects."""

import pytest
from helpers import ROOT

from nanoaudio import infer

RELEASED = ROOT / "tests/released/v2"


@pytest.fixture
def printed(capsys):
    def run(model, flags):
        infer.main([str(model), str(RELEASED / "talk.ogg"), *flags.split()])
        return capsys.readouterr().out

    return run


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("ab cd bad dac\ncd ab dac bad")
    return tmp_path / "text.txt"


@pytest.mark.parametrize("order", [1, 2, 4])
def test_lm_order(order, ctc_run, text, tmp_path):
    infer.main([str(ctc_run), "--lm", str(text), "--lm-order", str(order), "--save-lm", str(tmp_path / "lm.arpa")])
    assert (tmp_path / "lm.arpa").read_text().count("-grams:") == order


def test_a_word_bonus_brings_more_words(printed, text):
    text.write_text("a b ab ba")
    few, many = (printed(RELEASED / "ctc.pt", f"--lm {text} --word-bonus={bonus}") for bonus in (-20, 20))
    assert len(few.split()) < len(many.split())


def test_hotwords_are_favoured_by_their_bonus(printed):
    without, favoured = (printed(RELEASED / "ctc.pt", f"--hotwords abba --hotword-bonus {bonus}") for bonus in (0, 50))
    assert without.count("abba") < favoured.count("abba")


def test_a_length_penalty_brings_longer_captions(printed):
    short, long = (printed(RELEASED / "caption.pt", f"--beam 8 --length-penalty={power}") for power in (-3, 3))
    assert len(short.split()) < len(long.split())


@pytest.mark.slow
def test_resampling_takes_its_own_path(capsys):
    def steps_shown(flags):
        model, audio = RELEASED / "diffusion-uniform.pt", RELEASED / "0.wav"
        infer.main([str(model), str(audio), "--show-steps", "--steps", "8", *flags.split()])
        return capsys.readouterr().err.splitlines()

    plain, resampled = steps_shown(""), steps_shown("--resample 2 --jump 2")
    assert len(resampled) > len(plain)
    assert steps_shown("--resample 2 --jump 4") != resampled
    assert steps_shown("--resample 2 --jump 2 --progressive") != resampled
