"""BLEU, ROUGE-L and CIDEr-D."""

import pytest

from nanoaudio.captions import caption_scores


def test_scores_equal_pycocoevalcap():
    captions = ["a soft flute plays a slow tune", "loud loud drums", "a guitar is strummed while a man sings", "piano"]
    references = [
        ["a soft flute plays a slow rising tune", "a slow tune on a soft flute"],
        ["loud drums and a bass", "the drums are loud", "drums"],
        ["a man sings while a guitar is strummed"],
        ["a soft piano plays", "an organ"],
    ]
    expected = [0.8527145932, 0.8155869911, 0.7362828829, 0.632133922, 0.6532812347, 3.6752693758]  # from its 1.2
    assert list(caption_scores.score(captions, references).values()) == pytest.approx(expected, abs=1e-8)
    assert caption_scores.score(captions[:1], references[:1])["cider"] is None
