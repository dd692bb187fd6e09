"""--align: a recording and its untimed text. The model here hears just what a test says was spoken."""

import json
from pathlib import Path

import numpy as np
import pympi
import pytest
import soundfile
from decoding import emissions_of, random_log_p, seeds
from helpers import prepare
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio import infer
from nanoaudio.alphabet import Vocab
from nanoaudio.console import InputError
from nanoaudio.corpora import Author, Corpus
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.search import forced
from nanoaudio.timing.sentences import find_sentences

LATIN = Vocab(["", *" abcdefghijklmnopqrstuvwxyz"], {"version": 2})
FRAME = 0.05  # a symbol takes two, and _ is a pause of as many


def hear(symbols, vocab=LATIN):
    path = np.array([[vocab.ids.get(symbol, 0), 0] for symbol in symbols]).flatten()
    return emissions_of(np.log(np.eye(len(vocab))[path] + 1e-6))


def aligned(spoken, text, vocab=LATIN, max_seconds=30):
    loud = np.repeat([symbol not in "_ " for symbol in spoken], round(2 * FRAME * 16_000))
    audio = (np.random.default_rng(0).normal(0, 0.1, len(loud)) * (loud + 0.001)).astype(np.float32)
    return find_sentences(hear(spoken, vocab), [("", text)], vocab, FRAME, audio, max_seconds)


def starts(rows):
    """In symbols."""
    return [round(word["start"] * 10) for row in rows if "unplaced" not in row for word in row["words"]]


def story(seed, n_words):
    rng = np.random.default_rng(seed)
    return " ".join("".join(rng.choice(LATIN.symbols[2:], rng.integers(2, 7))) for _ in range(n_words))


def test_another_script_is_romanised_and_kept_as_written():
    rows = aligned("stop tut _____da net ", "Стоп — тут! Да, нет.")
    assert [row["text"] for row in rows] == ["Стоп — тут!", "Да, нет."]
    assert starts(rows) == [0, 5, 14, 17]


def test_tokens_of_several_letters_are_used_as_such():
    vocab = Vocab(["", " ", "a", "tʰ", "eː"], {"version": 2})
    (row,) = aligned(["tʰ", "eː", " ", "a", "tʰ", " "], "tʰeː atʰ", vocab)
    assert row["score"] > 0.99 and starts([row]) == [0, 3]


def test_digits_take_the_sound_that_lies_there():
    rows = aligned("open zero seven _________nine left ", "Open 0 7. 9 left.")
    assert [word["word"] for row in rows for word in row["words"]] == ["Open", "0", "7.", "9", "left."]
    assert starts(rows) == [0, 5, 10, 25, 30]
    assert rows[0]["end"] >= 1.5 and rows[0]["score"] < 1


@pytest.mark.parametrize("text", ["ሀለ መሰ፡፡ ረበ ተነ፡፡", "ሀለ፡መሰ።ረበ፡ተነ።"])
def test_ethiopic_words_and_stops(text):
    rows = aligned("ሀለ መሰ ___ረበ ተነ ", text, Vocab(["", *" ሀለመሰረበተነ"], {"version": 2}))
    assert [len(row["words"]) for row in rows] == [2, 2]


def test_unspaced_text_keeps_its_marks_and_spaces():
    vocab = Vocab.build([text := "ที่นี่ ครับ"], {})
    (row,) = aligned(text, text, vocab)
    assert row["text"] == text and row["score"] > 0.99


def test_a_text_with_no_stops_is_cut_at_pauses():
    parts = [story(seed, 10) for seed in range(3)]
    assert [row["text"] for row in aligned(" ______".join(parts), " ".join(parts))] == parts


@pytest.mark.slow
@pytest.mark.parametrize("stop", [".", ""])
def test_unwritten_speech_and_unspoken_text_shift_nothing(stop):
    intro, first, question, second, third, title, skipped = (story(seed, 25) for seed in range(7))
    spoken = " ___".join([intro, first, question, second, third]) + " "
    text = f"{stop} ".join([title, first, second, skipped, third]) + stop
    rows = aligned(spoken, text)
    assert " ".join(row["text"] for row in rows) == text
    assert " ".join(row["text"] for row in rows if "unplaced" in row) == f"{title}{stop} {skipped}{stop}"
    for row in (row for row in rows if "unplaced" not in row):
        assert row["words"][0]["start"] == pytest.approx(spoken.index(row["text"][:12]) / 10, abs=0.1)
        assert row["end"] - row["start"] < len(row["text"]) / 10 + 1.1


@pytest.mark.slow
def test_the_band_finds_the_text_again_after_a_skipped_passage(monkeypatch):
    monkeypatch.setattr(forced, "BAND", 1024)
    first, skipped, rest = story(0, 200), story(1, 40), story(2, 200)
    rows = aligned(f"{first} {rest} ", f"{first}. {skipped}. {rest}.")
    assert " ".join(row["text"] for row in rows if "unplaced" in row) == f"{skipped}."


def test_a_text_that_no_letter_of_the_model_can_spell_is_refused_as_such():
    with pytest.raises(InputError, match="none of its letters"):
        aligned("ሀለ መሰ", "ab cd", Vocab(["", *" ሀለመሰ"], {"version": 2}))


@pytest.mark.slow
@settings(max_examples=150)
@given(seeds, st.integers(1, 60), st.text("ab  7北.,\n—", max_size=40).map("a{}".format))
def test_any_text_keeps_every_sign_in_order_in_a_narrow_band(seed, n_frames, text):
    emissions, audio = emissions_of(3 * random_log_p(seed, n_frames)), np.ones(800 * n_frames, np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forced, "BAND", 24)
        try:
            rows = find_sentences(emissions, [("", text)], Vocab(["", *" ab"], {"version": 2}), FRAME, audio, 2)
        except InputError:
            assert "7" in text
            return
    assert "".join("".join(row["text"] for row in rows).split()) == "".join(text.split())
    edges = [edge for row in rows for edge in (row["start"], row["end"])]
    assert edges == sorted(edges) and 0 <= edges[0] and edges[-1] <= n_frames * FRAME + 1e-9


# ---- The command

SPOKEN = "ab cd bad dac _____dac dac ab cd _____bad cd cd ab "
TEXT = "Ab cd, bad dac! Dac dac ab cd. Bbb aaa ddd ccc bbb aaa ddd. Bad cd “cd” ab."


@pytest.fixture
def untimed(tmp_path, monkeypatch):
    def emissions(model, recordings):
        frames = hear(SPOKEN, model.network.vocab)
        picked = np.arange(round(len(SPOKEN) / 10 / model.frame_seconds)) * model.frame_seconds / FRAME
        return [frames.part(picked.astype(int)) for _ in recordings]

    monkeypatch.setattr(CtcModel, "emissions", emissions)
    monkeypatch.chdir(tmp_path)
    Path("untimed").mkdir()
    for seed, name in enumerate(["bare", "one", "other"]):
        soundfile.write(f"untimed/{name}.wav", np.random.default_rng(seed).normal(0, 0.1, 1600 * len(SPOKEN)), 16_000)
    Path("untimed/one.txt").write_text(TEXT, "utf-8")
    Path("untimed/other.txt").write_text("Bbb aaa ddd ccc bbb aaa ddd aaa. Ccc bbb ddd aaa bbb ccc ddd bbb aaa.")


@pytest.mark.slow
@pytest.mark.parametrize("form, suffix", [("eaf", "eaf"), ("textgrid", "TextGrid")])
def test_a_folder_loses_no_text_and_a_bad_pair_stops_nothing(form, suffix, ctc_run, untimed, capsys):
    command = [str(ctc_run), "--align", "untimed", "--format", form, "--out", "timed"]
    with pytest.raises(SystemExit):
        infer.main(command)
    said = capsys.readouterr().err
    assert "bare.wav: found no text" in said and "other.txt: it is not the text of" in said
    assert "next: python preprocess.py timed" in said
    path = Path(f"timed/one.{suffix}")
    clips = Corpus().add(path)
    assert " ".join(clip.texts[0] for clip in clips) == TEXT
    assert [clip.author for clip in clips] == [Author.PERSON, Author.PERSON, Author.DRAFT, Author.PERSON]
    assert "check the times" in path.read_text("utf-8")
    assert len(prepare("timed", "--val-fraction", 0, out=Path("blob"))[0]) == 3

    path.write_text(path.read_text("utf-8").replace("Dac dac ab cd.", "Dac ab cd."), "utf-8")  # beside the unplaced one
    assert [clip.author for clip in Corpus().add(path)][1:3] == [Author.PERSON, Author.DRAFT]
    path.write_text(path.read_text("utf-8").replace("Bbb aaa ddd ccc", "Bbb"), "utf-8")
    Path("untimed/other.txt").write_text(TEXT, "utf-8")
    Path("untimed/bare.wav").unlink()
    infer.main(command)
    assert {clip.author for clip in Corpus().add(path)} == {Author.PERSON}
    assert Path(f"timed/other.{suffix}").exists()


def test_aligning_the_timed_files_again_keeps_their_segments_and_authors(ctc_run, untimed):
    infer.main([str(ctc_run), "untimed/one.wav", "--align", "untimed", "--format", "eaf", "--out", "timed"])
    infer.main([str(ctc_run), "untimed/one.wav", "--align", "timed", "--format", "eaf", "--out", "again"])
    before, after = ([(c.start, c.end, c.texts, c.author) for c in Corpus().add(name)] for name in ("timed", "again"))
    assert before == after
    infer.main([str(ctc_run), "--fill", "again", "--out", "filled"])
    assert [(c.start, c.end, c.texts, c.author) for c in Corpus().add("filled")] == before
    assert pympi.Eaf("again/one.eaf").get_annotation_data_for_tier("words")[1][2] == "cd,"


def test_what_is_unplaced_is_not_trained_on_in_other_formats(ctc_run, untimed, capsys):
    infer.main([str(ctc_run), "untimed/one.wav", "--align", "untimed/one.txt"])
    assert len(list(map(json.loads, capsys.readouterr().out.splitlines()))) == 3
    infer.main([str(ctc_run), "untimed/one.wav", "--align", "untimed/one.txt", "--format", "srt"])
    assert "[Bbb aaa ddd ccc bbb aaa ddd.]" in capsys.readouterr().out


def test_a_min_score_that_leaves_nothing_is_named(ctc_run, untimed):
    Path("untimed/one.txt").write_text("Ab cd bad dacc dac dac ab cd bad cd cd ab.")
    with pytest.raises(SystemExit, match="under --min-score"):
        infer.main([str(ctc_run), "untimed/one.wav", "--align", "untimed/one.txt", "--min-score", "0.999"])


def test_subtitles_keep_what_scores_low_or_does_not_fit_its_segment(ctc_run, untimed, capsys):
    Path("mine.txt").write_text(f"0.0 1.4 ab cd bad dac\n1.9 3.3 bbb bbb\n4.0 4.1 {'abc ' * 9}")
    infer.main([str(ctc_run), "untimed/one.wav", "--align", "mine.txt", "--format", "srt", "--min-score", "0.7"])
    cues = [cue.splitlines()[2] for cue in capsys.readouterr().out.strip().split("\n\n")]
    assert cues == ["ab cd bad dac", "[bbb bbb]", f"[{'abc ' * 8}abc]"]
