import html

import numpy as np
import pytest
import regex
import torch
import torchaudio
from decoding import emissions_of, random_log_p, seeds
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio.alphabet import Vocab
from nanoaudio.search import viterbi
from nanoaudio.timing import editors
from nanoaudio.timing.sentences import split_sentences
from nanoaudio.timing.subtitles import subtitles
from nanoaudio.timing.utterances import utterances
from nanoaudio.timing.words import text_of, timed_words


@given(seeds, st.lists(st.integers(1, 3), min_size=1, max_size=5))
def test_alignment_equals_torchaudio(seed, labels):
    log_p = random_log_p(seed, 12)
    path, scores = torchaudio.functional.forced_align(torch.tensor(log_p)[None], torch.tensor([labels]))
    spans = torchaudio.functional.merge_tokens(path[0], scores[0])
    assert [t[:3] for t in viterbi.align(emissions_of(log_p), labels).values()] == [
        (s.token, s.start, s.end) for s in spans
    ]


def test_alignment_follows_its_band(monkeypatch):
    monkeypatch.setattr(viterbi, "BAND", 40)
    labels = np.random.default_rng(0).integers(1, 4, 300)
    path = np.stack([labels, 0 * labels, 0 * labels], 1).flatten()
    tokens = viterbi.align(emissions_of(np.log(0.01 + 0.96 * np.eye(4)[path])), labels.tolist())
    assert [token.start for token in tokens.values()] == list(range(0, 900, 3))


def perfect_words(text, vocab=None):
    vocab = vocab or Vocab(["", *sorted(set(text))])
    tokens = [viterbi.Token(label, 2 * i, 2 * i + 1, 0.9) for i, label in enumerate(vocab.encode(text))]
    return timed_words(tokens, vocab, 0.04, 1000)


@pytest.mark.parametrize("stop", [". ", "۔ ", "። ", "።", "፡፡ ", "։ ", "។ ", "။ ", "।", "། ", "。", "。」", "?“ ", "؟ "])
def test_sentences_end_at_any_full_stop(stop):
    sentences = [f"ab Dr. A. B 3.5{stop}", f"cd\nef{stop}", f"gh{stop}"]
    assert [found.strip() for found in split_sentences("".join(sentences))] == [text.strip() for text in sentences]


@given(st.text("ab 北京ーเที่าང་ིស្", max_size=30))
def test_words_give_back_their_text(text):
    assert text_of(perfect_words(text)) == " ".join(text.split())


def test_hangul_words_are_joined_again():
    vocab = Vocab.build(["한국어 말"], {"version": 2})
    assert vocab.decomposed and [word["word"] for word in perfect_words("한국어 말", vocab)] == ["한국어", "말"]


@pytest.mark.parametrize("unit", ["เราจึงไปเดินเล่นที่สวน", "ง เราไป", "སློབ་གྲྭར་འགྲོ་", "ខ្មែរស្រី", "കുട്ടികൾക്കു", "北京、"])
def test_lines_break_only_between_whole_characters(unit):
    text = unit * 12
    lines = [line for line in subtitles(perfect_words(text), 1000).splitlines() if line[:1] not in "0123456789"]
    assert len(lines) > 1 and regex.fullmatch(" ?".join(map(regex.escape, lines)), text)
    assert not any(regex.search(r"^[\p{M}\p{P}า]|[เไ្്\u0f40-\u0fbc]$", line) for line in lines)


pauses = st.floats(0, 2, allow_subnormal=False)  # commands make this process flush those to zero


@given(
    st.lists(st.tuples(st.sampled_from(["a", "-->", "<b>", "{\\an8}", "x\n\ny", "&lt;", "北" * 30]), pauses)),
    st.booleans(),
)
def test_subtitles_keep_every_word_as_text_and_in_order(spoken, vtt):
    starts = np.cumsum([0.1 + pause for _, pause in spoken]).tolist()
    words = [{"word": word, "start": at, "end": at + 0.1} for (word, _), at in zip(spoken, starts, strict=True)]
    blocks = subtitles(words, max(starts, default=0) + 0.1, vtt).removeprefix("WEBVTT\n\n").split("\n\n")[:-1]
    times, text = [], ""
    for number, block in enumerate(blocks, 1):
        name, span, *lines = block.split("\n")
        assert name == str(number) and 1 <= len(lines) <= 2
        times += span.split(" --> ")
        text += "".join(lines)
    assert times == sorted(times) and "-->" not in text and "<b>" not in text and (vtt or "{\\" not in text)
    shown = html.unescape(text).replace("\u2060", "")
    assert "".join(shown.split()) == "".join("".join(word for word, _ in spoken).split())


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(['"a"', "<&>", "ž", "北"]), st.sampled_from([0, 0.1, 0.5, 4])), max_size=30))
def test_independent_parsers_open_drafts(tmp_path, spoken):
    pympi, praat = pytest.importorskip("pympi"), pytest.importorskip("praatio.textgrid")
    ends = np.cumsum([0.3 + pause for _, pause in spoken]).tolist()
    words = [
        {"word": word, "start": end - 0.3, "end": end, "score": 1, "confidence": 1}
        for (word, _), end in zip(spoken, ends, strict=True)
    ]
    seconds = max(ends, default=0)
    cut = utterances(words, seconds, max_seconds=3)
    assert [word for row in cut for word in row["words"]] == words
    assert all(row["end"] - row["start"] <= 3.001 for row in cut)
    assert len(cut) >= sum(pause == 4 for _, pause in spoken)

    (tmp_path / "a.eaf").write_text(
        editors.eaf(editors.Transcript(cut), tmp_path / "in/my talk.wav", tmp_path / "out"), "utf-8"
    )
    (tmp_path / "a.TextGrid").write_text(editors.textgrid(editors.Transcript(cut), seconds), "utf-8")
    elan, grid = pympi.Eaf(str(tmp_path / "a.eaf")), praat.openTextgrid(str(tmp_path / "a.TextGrid"), False)
    assert elan.media_descriptors[0]["RELATIVE_MEDIA_URL"] == "../in/my talk.wav"
    for tier, rows, key in ("utterances", cut, "text"), ("words", words, "word"):
        expected = [(round(1000 * row["start"]), round(1000 * row["end"]), row[key]) for row in rows]
        assert [entry[:3] for entry in elan.get_annotation_data_for_tier(tier)] == expected
        assert [(round(1000 * a), round(1000 * b), text) for a, b, text in grid.getTier(tier).entries] == expected
