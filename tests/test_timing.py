import numpy as np
import torch
import torchaudio
from decoding import emissions_of, random_log_p, seeds
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio.alphabet import Vocab
from nanoaudio.timing import viterbi
from nanoaudio.timing.sentences import find_sentences


@given(seeds, st.lists(st.integers(1, 3), min_size=1, max_size=5))
def test_alignment_equals_torchaudio(seed, labels):
    log_p = random_log_p(seed, 12)
    path, scores = torchaudio.functional.forced_align(torch.tensor(log_p)[None], torch.tensor([labels]))
    spans = torchaudio.functional.merge_tokens(path[0], scores[0])
    assert [t[:3] for t in viterbi.align(emissions_of(log_p), labels).values()] == [
        (s.token, s.start, s.end) for s in spans
    ]


def test_alignment_keeps_the_marks_and_spaces_of_unspaced_text():
    vocab = Vocab.build([text := "ที่นี่ ครับ"], {})
    path = np.array([[label, 0] for label in vocab.encode(text)]).flatten()
    (row,) = find_sentences(emissions_of(np.log(1e-4 + np.eye(len(vocab))[path])), text, vocab, 0.1, 2.2, 30)
    assert row["text"] == text and row["score"] > 0.99


def test_alignment_follows_its_band(monkeypatch):
    monkeypatch.setattr(viterbi, "BAND", 40)
    labels = np.random.default_rng(0).integers(1, 4, 300)
    path = np.stack([labels, 0 * labels, 0 * labels], 1).flatten()
    tokens = viterbi.align(emissions_of(np.log(0.01 + 0.96 * np.eye(4)[path])), labels.tolist())
    assert [token.start for token in tokens.values()] == list(range(0, 900, 3))
