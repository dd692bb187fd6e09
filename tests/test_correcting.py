"""Correct a little: each utterance has its author, and --fill drafts the rest again with the person's words."""

import re
import shutil
from pathlib import Path

import numpy as np
import pympi
import pytest
import soundfile
from decoding import emissions_of
from helpers import prepare
from praatio import textgrid

from nanoaudio import infer
from nanoaudio.corpora import Author, Corpus, drafts
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.timing import editors
from nanoaudio.timing.utterances import utterance_of

STARTS = [1, 4, 7, 10, 40, 43]  # of six times "ab bad", whose last letter is nearly as like a c
LETTER = {Author.PERSON: "p", Author.CORRECTED: "c", Author.DRAFT: "-"}
SUFFIXES = {"eaf": ".eaf", "textgrid": ".TextGrid"}
both_editors = pytest.mark.parametrize("form", SUFFIXES)


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch):
    def emissions(model, recordings):
        vocab = model.network.vocab
        p = np.eye(len(vocab))[np.zeros(round(46 / model.frame_seconds), int)]
        for start in STARTS:
            frames = [int((start + 0.1 * i) / model.frame_seconds) for i in range(7)]
            p[frames] = np.eye(len(vocab))[vocab.encode("ab bad ")]
            p[frames[5], vocab.encode("dc")] = 0.52, 0.48
        return [emissions_of(np.log(p + 1e-9)) for _ in recordings]

    monkeypatch.setattr(CtcModel, "emissions", emissions)
    monkeypatch.chdir(tmp_path)
    record("in/talk.wav")


def record(name, seed=0):
    loud = sum(np.abs(np.arange(46 * 16_000) / 16_000 - start - 0.3) < 0.3 for start in STARTS)
    Path(name).parent.mkdir(exist_ok=True)
    soundfile.write(name, np.random.default_rng(seed).normal(0, 0.1, len(loud)) * (loud + 0.001), 16_000)


@pytest.fixture
def run(ctc_run):
    return lambda command: infer.main([str(ctc_run), *command.split()])


def rows_of(path, tier="utterances"):
    if path.suffix == ".eaf":
        return [(a / 1000, b / 1000, text) for a, b, text in sorted(pympi.Eaf(path).get_annotation_data_for_tier(tier))]
    return list(map(tuple, textgrid.openTextgrid(path, False).getTier(tier).entries))


def save(path, rows, tier="utterances"):
    """As another program does, which writes the whole file again."""
    if path.suffix == ".eaf":
        eaf = pympi.Eaf(path)
        eaf.remove_all_annotations_from_tier(tier) if tier in eaf.tiers else eaf.add_tier(tier, "utterances")
        for start, end, text in rows:
            eaf.add_annotation(tier, round(1000 * start), round(1000 * end), text)
        path.unlink()
        eaf.to_file(path)
    else:
        grid = textgrid.openTextgrid(path, False)
        new = textgrid.IntervalTier(tier, rows, 0, grid.maxTimestamp)
        grid.replaceTier(tier, new) if tier in grid.tierNames else grid.addTier(new)
        grid.save(path, "short_textgrid", True)


def retype(path, texts, tier="utterances"):
    save(path, [(start, end, texts.get(i, text)) for i, (start, end, text) in enumerate(rows_of(path, tier))], tier)


def authors(source, **flags):
    return "".join(LETTER[clip.author] for clip in Corpus(**flags).add(source))


@pytest.fixture
def draft(run, form):
    run(f"in --format {form} --out drafts")
    return Path("drafts/talk" + SUFFIXES[form])


@pytest.mark.slow
@both_editors
def test_what_is_changed_added_or_cut_again_is_the_persons(draft):
    rows = rows_of(draft)
    save(draft, rows)
    assert authors(draft) == "------"
    save(draft, [(rows[0][0] + 0.01, *rows[0][1:]), *rows[1:5], (*rows[5][:2], "ab"), (45, 45.6, "new")])
    assert authors(draft) == "c----cc"


@pytest.mark.slow
@both_editors
def test_what_lies_between_near_edits_is_checked(draft, capsys):
    retype(draft, {0: "Ab bad", 2: "ab dab", 5: "cd"})
    assert authors(draft) == "ccc--c"
    assert len(prepare("drafts", out=Path("blob"))[0]) == 4


@pytest.mark.slow
@both_editors
@pytest.mark.parametrize("start", [1, 20])
def test_a_note_on_another_tier_changes_nothing(start, draft):
    save(draft, [(start, start + 1, "not checked yet")], "to do")
    assert authors(draft) == authors(draft, tiers=["utterances"]) == "------"
    save(draft, [(30, 31, "cd")], "utterances@Bob")
    assert authors(draft) == "----c--"


@pytest.mark.slow
@both_editors
def test_a_word_that_was_corrected_in_its_own_tier_counts_for_its_utterance_alone(draft):
    retype(draft, {3: "dab"}, "words")
    assert authors(draft) == "-c----"
    assert Corpus().add(draft)[1].texts == ["ab dab"]


def test_a_textgrid_that_has_lost_its_record_is_still_a_draft(run):
    run("in --format textgrid --out drafts")
    grid = textgrid.openTextgrid("drafts/talk.TextGrid", False)
    grid.removeTier(drafts.RECORD)
    grid.save("in/talk.TextGrid", "long_textgrid", True)
    save(Path("in/talk.TextGrid"), [(1, 2, "a note")], "to do")
    assert authors("in/talk.TextGrid") == "------"


@pytest.mark.slow
@both_editors
def test_fill_drafts_the_rest_with_the_persons_words_and_changes_nothing_of_theirs(draft, run):
    retype(draft, {0: "Ab bac!", 2: "ab bac"})
    save(draft, [(4, 5, "a note")], "notes")
    original = draft.read_bytes()
    run("--fill drafts --out again")
    copy = Path("again") / draft.name
    assert draft.read_bytes() == original
    assert [text for *_, text in rows_of(copy)][:5] == ["Ab bac!", "ab bad", "ab bac", "ab bac", "ab bac"]
    assert [row[:2] for row in rows_of(copy)] == [row[:2] for row in rows_of(draft)]
    assert rows_of(copy, "notes") == rows_of(draft, "notes")
    assert [text for *_, text in rows_of(copy, "words")][6:10] == ["ab", "bac"] * 2
    assert "bad" not in [text for start, _, text in rows_of(copy, "doubts") if 9 < start < 42]
    assert authors(copy) == "ccc---"

    retype(copy, {5: "cd"})
    run("--fill again --out third")
    assert authors("third") == "ccc--c"
    assert len(prepare("drafts", "again", "third", out=Path("blob"))[0]) == 4


@pytest.mark.slow
@both_editors
def test_an_emptied_utterance_is_filled_and_is_not_checked_by_its_neighbours(draft, run):
    retype(draft, {0: "cd", 1: "", 2: "cd cd"})
    run("--fill drafts --out again")
    assert authors("again") == "c-c---"


@pytest.mark.slow
@both_editors
def test_what_is_typed_among_the_doubts_stays(draft, run):
    save(draft, [(4.3, 4.6, "dab?")], "doubts")
    run("--fill drafts --out again")
    assert "dab?" in [text for *_, text in rows_of(Path("again") / draft.name, "doubts")]


def test_filling_one_speaker_leaves_the_others_text_the_models(run):
    Path("in/talk.rttm").write_text("SPEAKER talk 1 0 9 <NA> <NA> A\nSPEAKER talk 1 9 37 <NA> <NA> B")
    run("in --format eaf --out drafts")
    run("--fill drafts --tier utterances@A --out again")
    assert authors("again") == "------"


def written(*turns):
    """A draft of these speakers' words, each of which is a start and a text."""
    rows = []
    for speaker, spoken in turns:
        words = [{"word": text, "start": start, "end": start + 0.5, "score": 1} for start, text in spoken]
        rows.append(utterance_of(words) | {"speaker": speaker})
    Path("in/talk.eaf").write_text(editors.eaf(editors.Transcript(rows), Path("in/talk.wav"), Path("in")), "utf-8")
    return Path("in/talk.eaf")


def test_words_of_a_script_with_no_spaces_are_joined_without_them():
    path = written(("", [(1, "你"), (2, "好")]))
    assert authors(path) == "-"
    retype(path, {1: "们"}, "words")
    assert Corpus().add(path)[0].texts == ["你们"]


def test_a_word_that_is_corrected_goes_to_its_own_speaker():
    path = written(("A", [(1, "a1"), (3, "a2"), (5, "a3")]), ("B", [(2, "b1")]))
    retype(path, {1: "mended"}, "words")
    assert [clip.texts for clip in Corpus().add(path)] == [["a1 a2 a3"], ["mended"]]


def test_an_untouched_draft_of_an_earlier_release_stays_one_where_speakers_overlap():
    path = written(("A", [(1, "a1"), (3, "a2")]), ("B", [(2, "b1")]))
    mark = f'"nanoaudio-draft">{drafts.checksum(["a1 a2", "b1"])}'
    path.write_text(re.sub(f'"{drafts.RECORD}">[^<]*', mark, path.read_text()))
    assert authors(path) == "--"
    retype(path, {0: "mended"}, "utterances@A")
    assert authors(path) == "cc"


def segmented(path, links, tiers):
    eaf = pympi.Eaf()
    eaf.remove_tier("default")
    for link in links:
        eaf.add_linked_file(f"file:///elsewhere/{link}", f"./{link}", "audio/x-wav")
    for name, starts in tiers.items():
        eaf.add_tier(name, part=name)
        for start in starts:
            eaf.add_annotation(name, 1000 * start - 200, 1000 * start + 900, "")
    eaf.to_file(path)


def test_a_copy_links_to_all_its_media_and_nothing_is_read_twice(run):
    Path("in/talk.mp4").touch()
    segmented("in/frog story.eaf", ["talk.mp4", "talk.wav"], {"Ann": STARTS})
    Path("in/frog story.eaf").write_text("\n" + Path("in/frog story.eaf").read_text())
    run("--fill in --out drafts")
    links = [media["RELATIVE_MEDIA_URL"] for media in pympi.Eaf("drafts/frog story.eaf").media_descriptors]
    assert links == ["../in/talk.mp4", "../in/talk.wav"]
    assert authors("drafts") == "------"


def test_copies_that_were_there_are_not_counted_as_written(run, capsys):
    segmented("in/talk.eaf", ["talk.wav"], {"Ann": STARTS})
    run("--fill in --out drafts")
    assert "wrote 1 file" in capsys.readouterr().err
    run("--fill in --out drafts")
    assert "wrote 0 files" in capsys.readouterr().err


@pytest.mark.slow
def test_namesakes_get_a_copy_each(run):
    for seed, year in enumerate(["2020", "2021"]):
        record(f"{year}/ZOOM.wav", seed)
        segmented(f"{year}/ZOOM.eaf", ["ZOOM.wav"], {"Ann": STARTS[:1]})
        run(f"--fill {year} --out drafts --overwrite")
    assert [Path(clip.audio).resolve().parent.name for clip in Corpus().add("drafts")] == ["2020", "2021"]


def test_each_speaker_is_heard_in_their_own_microphone(run, monkeypatch):
    heard, emissions = [], CtcModel.emissions
    monkeypatch.setattr(CtcModel, "emissions", lambda model, audio: heard.extend(audio) or emissions(model, audio))
    for seed, name in enumerate(["ann", "bob"]):
        record(f"two/{name}.wav", seed)
    segmented("two/talk.eaf", ["ann.wav", "bob.wav"], {"ann": STARTS[::2], "bob": STARTS[1::2]})
    run("--fill two --out drafts")
    assert [Path(clip.audio).stem for clip in Corpus().add("drafts")] == ["ann", "bob"] * 3
    assert len(heard) == 2 and not np.array_equal(*heard)


def test_words_stay_out_of_a_listeners_pauses(run):
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.IntervalTier("Ann", [(0.5, 45, "?")], 0, 46))
    grid.addTier(textgrid.IntervalTier("Bob", [(2, 2.6, "mm"), (20, 20.6, "mm")], 0, 46))
    grid.save("in/talk.TextGrid", "long_textgrid", True)
    Path("in/talk.TextGrid").write_text(Path("in/talk.TextGrid").read_text().replace('"?"', '""'))
    run("--fill in --out drafts")
    shutil.copy("drafts/talk.TextGrid", "in")  # no ledger knows it there
    assert [(clip.speaker, len(clip.texts[0].split())) for clip in Corpus().add("in")] == [
        ("Ann", 12),
        *[("Bob", 1)] * 2,
    ]
    assert authors("in") == "-pp"


def test_turns_are_cut_and_no_word_is_lost_and_a_bad_file_stops_nothing(run, capsys):
    record("in/my talk 2.wav")
    Path("in/my talk 2.rttm").write_text("SPEAKER my talk 2 1 0.5 30 <NA> <NA> Speaker 1 <NA> <NA>\n")
    Path("in/talk.rttm").touch()
    with pytest.raises(SystemExit):
        run("in --format eaf --out drafts")
    assert "talk.rttm: it has no SPEAKER line" in capsys.readouterr().err
    clips = Corpus(tiers=["utterances"]).add("drafts")
    assert [(clip.speaker, *clip.texts) for clip in clips] == [("Speaker 1", "ab bad")] * 4 + [
        ("unknown", "ab bad")
    ] * 2
    assert clips[0].start == 0.5 and max(clip.end - clip.start for clip in clips) <= 15


def test_a_recording_on_a_share_is_linked_as_elan_links_it():
    assert 'MEDIA_URL="file://server/share/a.wav"' in editors.eaf(
        editors.Transcript([]), Path("//server/share/a.wav"), Path()
    )


def test_the_mark_of_subtitles_is_no_line_of_a_cue(run, capsys):
    run("in/talk.wav --format srt")
    assert [len(cue.splitlines()) for cue in capsys.readouterr().out.split("\n\n")] == [3] * 6 + [0]
