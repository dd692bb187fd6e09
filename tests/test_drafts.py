"""Drafts that fit a linguist's files: their segments, their tiers and their cuts."""

import json
import re
import shutil

import numpy as np
import pympi
import pytest
import soundfile
from decoding import emissions_of, model_of
from helpers import beeps, lay_out, prepare, train
from praatio import textgrid

from nanoaudio import infer, preprocess
from nanoaudio.alphabet import Vocab
from nanoaudio.blobs import nonspeech
from nanoaudio.corpora import Author, Corpus, drafts
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.timing import cuts, doubts, editors
from nanoaudio.timing.edges import spread
from nanoaudio.timing.subtitles import subtitles
from nanoaudio.timing.utterances import utterances

SAID = ["ab cd", "bad dac", "cd ab"]
SPANS = [(0.0, 0.7), (1.2, 2.1), (2.6, 3.3)]


@pytest.fixture(autouse=True)
def faultless_hearing(monkeypatch):
    """Whatever the CPU has made of the tiny model, it hears the talk as it was said."""

    def emissions(model, recordings):
        vocab = model.network.vocab
        path = np.zeros(round(3.8 / model.frame_seconds), int)
        for text, (start, _) in zip(SAID, SPANS, strict=True):
            for i, label in enumerate(vocab.encode(f"{text} ")):
                path[int((start + 0.15 + 0.1 * i) / model.frame_seconds)] = label
        return [emissions_of(np.log(np.eye(len(vocab))[path] + 1e-9)) for _ in recordings]

    monkeypatch.setattr(CtcModel, "emissions", emissions)


@pytest.fixture
def folder(tmp_path):
    pause = np.random.default_rng(0).normal(0, 0.002, 8000)
    (tmp_path / "in").mkdir()
    soundfile.write(
        tmp_path / "in/talk.wav", np.concatenate([x for text in SAID for x in (beeps(text), pause)]), 16_000
    )
    return tmp_path / "in"


def run(model, *arguments):
    infer.main([str(model), *map(str, arguments)])


def new_eaf():
    eaf = pympi.Eaf()
    eaf.remove_tier("default")
    eaf.add_linked_file("talk.wav", "./talk.wav")
    return eaf


def milliseconds(i):
    return [round(1000 * time) for time in SPANS[i]]


def texts_in(path, tier):
    return [annotation[2] for annotation in sorted(pympi.Eaf(str(path)).get_annotation_data_for_tier(tier))]


def authors_in(source):
    return [(clip.texts[0], clip.author) for clip in Corpus().add(source)]


def test_empty_annotations_are_filled_and_all_else_stays(ctc_run, folder, tmp_path):
    eaf = new_eaf()
    for name, turns in {"Ann": {0: "", 2: "Žluť & co"}, "Bob": {1: ""}}.items():
        eaf.add_tier(name, part=name)
        for i, text in turns.items():
            eaf.add_annotation(name, *milliseconds(i), text)
    eaf.to_file(str(folder / "talk.eaf"))
    original = (folder / "talk.eaf").read_bytes().replace(b"\n", b"\r\n")
    (folder / "talk.eaf").write_bytes(original)
    run(ctc_run, "--fill", folder, "--out", tmp_path / "out")

    copy = tmp_path / "out/talk.eaf"
    assert texts_in(copy, "Ann") == ["ab cd", "Žluť & co"]
    assert texts_in(copy, "Bob") == ["bad dac"]
    before, after = pympi.Eaf(str(folder / "talk.eaf")), pympi.Eaf(str(copy))
    assert (after.timeslots, after.linguistic_types) == (before.timeslots, before.linguistic_types)
    assert [tier[2] for tier in after.tiers.values()] == [tier[2] for tier in before.tiers.values()]
    assert (folder / "talk.eaf").read_bytes() == original

    moved = shutil.copy(copy, folder / "moved.eaf")
    assert [author for _, author in authors_in(moved)] == [Author.DRAFT, Author.DRAFT, Author.PERSON]
    copy.write_bytes(copy.read_bytes().replace(b"bad dac", b"bad dab"))
    assert [author for _, author in authors_in(copy.parent)] == [Author.DRAFT, Author.CORRECTED, Author.PERSON]
    run(ctc_run, "--fill", folder / "talk.eaf", "--out", tmp_path / "out")
    assert texts_in(copy, "Bob") == ["bad dab"]


def test_a_dependent_tier_gets_the_annotations_that_it_lacks(ctc_run, folder, tmp_path, capsys):
    eaf = new_eaf()
    eaf.add_linguistic_type("text", "Symbolic_Association", False)
    eaf.add_tier("id")
    for name in "tx", "english":
        eaf.add_tier(name, "text", "id")
    for i in range(3):
        eaf.add_annotation("id", *milliseconds(i), f"00{i}")
    eaf.add_ref_annotation("tx", "id", 100, "mine")
    eaf.to_file(str(folder / "talk.eaf"))
    with pytest.raises(SystemExit):
        run(ctc_run, "--fill", folder, "--out", tmp_path / "out")
    assert "--tier NAME" in capsys.readouterr().err
    run(ctc_run, "--fill", folder, "--out", tmp_path / "out", "--tier", "tx")
    assert texts_in(tmp_path / "out/talk.eaf", "tx") == ["mine", "bad dac", "cd ab"]
    assert texts_in(tmp_path / "out/talk.eaf", "english") == []


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_each_speaker_of_a_textgrid_gets_only_their_own_words(encoding, ctc_run, folder, tmp_path):
    grid = textgrid.Textgrid()
    for name, turns in {"Ann": [0, 2], "Bob": [1]}.items():
        grid.addTier(textgrid.IntervalTier(name, [(*SPANS[i], "?") for i in turns], 0, 3.8))
    grid.save(str(folder / "talk.TextGrid"), "long_textgrid", True)
    original = (folder / "talk.TextGrid").read_text().replace('"?"', '""')
    (folder / "talk.TextGrid").write_text(original, encoding)
    run(ctc_run, "--fill", folder, "--out", tmp_path / "out")
    filled = (tmp_path / "out/talk.TextGrid").read_text("utf-8")
    assert re.findall(r'(?:name|text) = "(.+)"', filled) == ["Ann", "ab cd", "cd ab", "Bob", "bad dac", drafts.RECORD]
    without_record = filled.replace("size = 3", "size = 2", 1).partition("    item [3]")[0]
    assert re.sub(r'text = ".+"', 'text = ""', without_record).split() == original.split()
    assert {author for _, author in authors_in(tmp_path / "out")} == {Author.DRAFT}


def test_a_backup_in_a_hidden_folder_is_not_filled(ctc_run, folder, tmp_path):
    eaf = new_eaf()
    eaf.add_tier("Ann")
    eaf.add_annotation("Ann", *milliseconds(0), "")
    eaf.to_file(str(folder / "talk.eaf"))
    (folder / ".stversions").mkdir()
    shutil.copy(folder / "talk.eaf", folder / ".stversions")
    run(ctc_run, "--fill", folder, "--out", tmp_path / "out")
    assert list((tmp_path / "out").rglob("*.eaf")) == [tmp_path / "out/talk.eaf"]


def test_a_copy_never_replaces_its_original(ctc_run, folder, capsys):
    run(ctc_run, folder, "--format", "eaf", "--out", folder)
    original = (folder / "talk.eaf").read_bytes()
    for source in folder, folder / "talk.eaf":
        with pytest.raises(SystemExit) as stop:
            run(ctc_run, "--fill", source, "--out", folder, "--overwrite")
        assert "would replace it" in f"{stop.value}{capsys.readouterr().err}"
    assert (folder / "talk.eaf").read_bytes() == original


def test_an_rttm_file_gives_a_tier_for_each_speaker(ctc_run, folder, tmp_path):
    turns = zip(SPANS, ["A", "B", "A"], strict=True)
    lines = [f"SPEAKER talk 1 {start} {end - start:.3f} <NA> <NA> {name} <NA> <NA>" for (start, end), name in turns]
    (folder / "talk.rttm").write_text("\n".join(lines))
    run(ctc_run, "--fill", folder, "--out", tmp_path / "out")
    clips = Corpus().add(tmp_path / "out")
    assert [(clip.start, clip.end) for clip in clips] == SPANS
    assert [(clip.speaker, *clip.texts) for clip in clips] == list(zip("ABA", SAID, strict=True))
    assert {clip.author for clip in clips} == {Author.DRAFT}


@pytest.mark.slow
def test_a_draft_takes_the_corpus_tier_name_and_can_be_split(ctc_run, folder, tmp_path, capsys):
    eaf = new_eaf()
    eaf.add_tier("tx@Ann")
    for i, text in enumerate(SAID):
        eaf.add_annotation("tx@Ann", *milliseconds(i), text)
    eaf.to_file(str(folder / "talk.eaf"))
    prepare(folder, "--val-fraction", 0, out=tmp_path / "speech")
    model = train("train_ctc", tmp_path, tmp_path / "run", f"--init {ctc_run} --steps 1 --lr 1e-9")
    run(model, folder / "talk.wav", "--format", "eaf", "--format", "srt", "--out", tmp_path / "out")
    assert capsys.readouterr().err.endswith(f"wrote 1 eaf file and 1 srt file to {tmp_path / 'out'}\n")
    draft = pympi.Eaf(str(tmp_path / "out/talk.eaf"))
    assert list(draft.get_tier_names()) == ["tx", "words", "doubts"]
    assert not draft.get_child_tiers_for("tx")
    assert texts_in(tmp_path / "out/talk.eaf", "tx") == SAID
    assert (tmp_path / "out/talk.srt").read_text().count("-->") == 3


def word(text, start, end, confidence=1):
    return {"word": text, "start": start, "end": end, "confidence": confidence, "score": confidence}


def test_doubts_are_shown_and_never_read_back(folder):
    words = [word("ab", 0, 0.3), word("cd", 0.3, 0.6) | {"doubted": True}]
    (folder / "talk.eaf").write_text(editors.eaf(editors.Transcript(utterances(words, 1)), folder / "talk.wav", folder))
    assert texts_in(folder / "talk.eaf", "doubts") == ["cd"]
    assert [clip.texts for clip in Corpus().add(folder)] == [["ab cd"]]


def test_words_cover_their_sound_and_meet_within_a_phrase():
    rng = np.random.default_rng(0)
    audio = rng.normal(0, 0.001, 48_000).astype(np.float32)
    for start, end in (0.5, 0.98), (1.0, 1.5), (2.0, 2.6):
        audio[round(16_000 * start) : round(16_000 * end)] *= 100
    marks = [word("a", 0.6, 0.8), word("b", 1.2, 1.3), word("c", 2.2, 2.3)]
    first, second, third = spread(marks, audio)
    assert first["end"] == second["start"]
    found = [first["start"], first["end"], second["end"], third["start"], third["end"]]
    assert found == pytest.approx([0.5, 0.99, 1.5, 2.0, 2.6], abs=0.021)


def learnt_cuts(words, is_cut, seconds, lm=None, vocab=None):
    weights, lengths = cuts.fit(cuts.cues(words, lm, vocab), np.array(is_cut[:-1]), np.array(seconds))
    cuts.mark(words, weights, lengths, lm, vocab)
    return ["ends_utterance" in each for each in words[:-1]]


def test_cuts_are_learnt_where_there_is_no_pause():
    vocab, lm = Vocab(["", *" abcd"]), model_of("ab cd da\ncd ab ab da\nab da\n" * 3)
    texts = "ab cd da cd ab da".split() * 10
    words = [word(text, 0.3 * i, 0.3 * (i + 1)) for i, text in enumerate(texts)]
    theirs = [text == "da" for text in texts]
    cuts.mark(words, cuts.USUAL_WEIGHTS, [], lm, vocab)
    assert not any("ends_utterance" in each for each in words)
    assert learnt_cuts(words, theirs, [0.9] * 20, lm, vocab) == theirs[:-1]
    assert subtitles(words, 20).count("-->") == 20


def test_a_transcriber_who_passes_over_pauses_gets_long_utterances():
    starts = np.cumsum([1.7 if i % 2 else 0.5 for i in range(200)])  # a pause of 1.2 s before every other word
    words = [word("ab", start, start + 0.5) for start in starts]
    learnt_cuts(words, [i % 8 == 0 for i in range(200)], [8.8] * 25)
    assert 20 <= len(utterances(words, starts[-1] + 1)) <= 32


def test_doubts_learn_which_cue_tells():
    vocab, lm = Vocab(["", *" abcd"]), model_of("ab cd\ncd ab\n" * 3)
    emissions = emissions_of(np.log(np.eye(len(vocab))[np.zeros(300, int)] + 1e-9))

    def doubted(weights):
        words = [word(text, i, i + 0.5) for i, text in enumerate(["ab", "dd", "cd"] * 100)]
        doubts.mark(words, weights, emissions, 1, lm, vocab)
        return words, {each["word"] for each in words if "doubted" in each}

    words, before = doubted(doubts.USUAL_WEIGHTS)
    is_wrong = doubts.wrong_words(words, ["ab", "da", "cd"] * 100, vocab)
    assert before == set()
    assert doubted(doubts.fit(doubts.cues(words, emissions, 1, lm, vocab), is_wrong))[1] == {"dd"}


def test_a_long_subtitle_breaks_at_its_pause():
    starts = [0.3 * i + 0.7 * (i >= 9) for i in range(18)]
    cues = subtitles([word(f"word{i}", at, at + 0.28) for i, at in enumerate(starts)], 10).split("\n\n")
    assert cues[0].endswith("word8")


def test_a_timed_transcript_gets_word_times_and_stays_a_persons(ctc_run, folder, tmp_path):
    eaf = new_eaf()
    eaf.add_tier("tx")
    for i, text in enumerate(["Ab, cd!", "Bad dac.", "cd ab"]):
        eaf.add_annotation("tx", *milliseconds(i), text)
    eaf.to_file(str(tmp_path / "mine.eaf"))
    formats = [flag for form in ("textgrid", "eaf", "srt") for flag in ("--format", form)]
    run(ctc_run, folder / "talk.wav", "--align", tmp_path / "mine.eaf", *formats, "--out", tmp_path / "out")
    words = textgrid.openTextgrid(str(tmp_path / "out/talk.TextGrid"), False).getTier("words").entries
    assert [entry.label for entry in words] == "Ab, cd! Bad dac. cd ab".split()
    assert (words[2].start, words[3].end) == pytest.approx((1.3, 2.0), abs=0.1)
    for name in "talk.TextGrid", "talk.eaf", "talk.srt":
        clips = Corpus().add(tmp_path / "out" / name)
        assert [(clip.texts, clip.author) for clip in clips][0] == (["Ab, cd!"], Author.PERSON)


def test_aligned_lines_lose_their_speakers_names_and_need_no_redirection(ctc_run, folder, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("Ann: Ab cd.\nBob: Bad dac.\nAnn: Cd ab.")
    run(ctc_run, folder / "talk.wav", "--align", tmp_path / "text.txt", "--out", tmp_path / "clips.jsonl")
    rows = list(map(json.loads, (tmp_path / "clips.jsonl").read_text().splitlines()))
    assert [(row["speaker"], row["text"]) for row in rows] == [
        ("Ann", "Ab cd."),
        ("Bob", "Bad dac."),
        ("Ann", "Cd ab."),
    ]
    assert not capsys.readouterr().out


def test_a_file_of_lines_never_replaces_the_users_own(ctc_run, folder, tmp_path):
    lay_out(tmp_path, {"mine.jsonl": "{}"})
    with pytest.raises(SystemExit, match="would be overwritten"):
        run(ctc_run, folder, "--format", "clips", "--out", tmp_path / "mine.jsonl")


def test_sounds_with_no_words_are_trained_on_and_belong_to_no_one(blobs):
    blob, ids = preprocess.load(blobs / "speech").with_nonspeech(10)
    batch = blob.batch(ids)
    assert 10 <= blob.hours(ids) * 3600 < 18
    assert set(batch.texts) == {""}
    assert batch.audio.abs().amax(1).min() > 0.04
    assert blob.unjoined(ids) == []
    assert np.array_equal(next(nonspeech.sounds(1)), (blob.audio(ids[0]) * 32768).numpy())
