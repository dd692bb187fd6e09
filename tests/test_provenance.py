"""Audio has an identity and text has an author: no flattering score, and no model's text taken for a person's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import ROOT, SPOKEN, beeps, lay_out, prepare, talk, train
from praatio import textgrid

from nanoaudio import infer, preprocess
from nanoaudio.blobs import identity
from nanoaudio.corpora import Author, Corpus
from nanoaudio.inference import formats


def table(path, rows, header="audio,start,end,text"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


def score(capsys, *arguments):
    capsys.readouterr()
    infer.main(list(map(str, arguments)))
    return json.loads(capsys.readouterr().out)


def sound_of(audio):
    samples = identity.to_int16(audio)
    digest = identity.shorten(identity.hash_samples(samples))
    return identity.Sound(digest, digest, 0, len(samples))


# ---- The same audio


@pytest.mark.slow
def test_clips_that_share_a_hum_are_other_audio():
    speech = preprocess.read_audio(ROOT / "data/embedded/speech/test.opus")[: 10 * 64_000].reshape(10, -1)
    hum = 0.5 * (np.arange(64_000) % 320 == 0) * np.random.default_rng(0).uniform(0.5, 1, 64_000)
    first, *others = (sound_of(0.3 * audio + hum) for audio in speech)
    assert not any(sound in identity.Sounds([first]) for sound in others)


def test_the_same_tones_under_other_noise_are_other_audio():
    known = identity.Sounds([sound_of(beeps("ab cd bad dac ab cd", seed=0))])
    assert sound_of(beeps("ab cd bad dac ab cd", seed=0)) in known
    assert sound_of(beeps("ab cd bad dac ab cd", seed=1)) not in known


@pytest.mark.parametrize("start, length, shares", [(1.9, 2, False), (1.5, 2, True), (1.8, 0.3, True), (0, 9, True)])
def test_neighbours_may_touch_but_not_overlap(start, length, shares):
    def part(start, length):
        return identity.Sound(hash((start, length)), 7, int(16_000 * start), int(16_000 * length))

    assert (part(start, length) in identity.Sounds([part(0.5, 1.5)])) == shares


# ---- Scores


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A model that was trained on the first utterance of three talks, and validated on that of a fourth."""
    folder = tmp_path_factory.mktemp("project")
    rows = [(talk(folder / f"{i}.wav", i), 0, 1.1, SPOKEN[0], "val" if i == 3 else "train") for i in range(4)]
    prepare(table(folder / "t.csv", rows, "audio,start,end,text,split"), out=folder / "speech")
    train("train_ctc", folder, folder / "run", "--steps 1")
    return folder


def recut(project, folder):
    """Both utterances of the first talk, from a copy of it in another format, and with other times."""
    soundfile.write(folder / "copy.flac", soundfile.read(project / "0.wav", dtype="int16")[0], 16_000)
    return table(folder / "t.csv", [("copy.flac", 0.07, 1.2, SPOKEN[0]), ("copy.flac", 3.6, 4.4, SPOKEN[1])])


@pytest.mark.slow
@pytest.mark.parametrize("as_blob", [False, True])
def test_a_clip_that_was_trained_on_is_left_out_unless_asked_for(as_blob, project, tmp_path, capsys):
    source = recut(project, tmp_path)
    if as_blob:
        prepare(source, "--val-fraction", 0, out=(source := tmp_path / "blob"))
    result = score(capsys, project / "run", "--score", source)
    assert (result["clips"], result["words"], result["trained_on"], result["flattered_by"]) == (1, 2, 1, {})
    asked = score(capsys, project / "run", "--score", source, "--split", "train")
    assert (asked["clips"], asked["trained_on"], asked["flattered_by"]) == (2, 0, {"training": 1})


@pytest.mark.slow
def test_comparing_reporting_and_tuning_leave_out_what_either_model_knows(project, ctc_run, tmp_path, capsys):
    source, page = recut(project, tmp_path), tmp_path / "page.html"
    result = score(capsys, ctc_run, "--score", source, "--compare", project / "run", "--report", page)
    assert (result["clips"], result["trained_on"]) == (1, 1)
    assert "was trained on 1 clip" in page.read_text()
    infer.main([str(project / "run"), "--lm", str(project / "speech"), "--tune", str(source)])
    assert "tuned on 1 clip" in capsys.readouterr().err


def test_nothing_but_training_clips_is_an_error(project, tmp_path):
    with pytest.raises(preprocess.InputError, match="--split train"):
        infer.load(project / "run").score(table(tmp_path / "t.csv", [(project / "1.wav", 0, 1, "ab")]))


@pytest.mark.slow
def test_a_score_says_what_flatters_it(project, tmp_path, capsys):
    blob = project / "speech"
    result = score(capsys, project / "run", "--score", blob, "--lm", blob, "--tune", blob)
    assert result["flattered_by"] == {"validation": 1, "tuning": 1, "language_model": 1}
    for text, is_held in (f"{SPOKEN[0]}\ndac", True), ("ab cd dac\nbad cd bad", False):
        (tmp_path / "book.txt").write_text(text)
        result = score(capsys, project / "run", "--score", blob, "--lm", tmp_path / "book.txt")
        assert ("language_model" in result["flattered_by"]) == is_held


@pytest.mark.slow
def test_what_a_model_has_heard_is_inherited(project, blobs, tmp_path, capsys):
    child = train("train_ctc", blobs, tmp_path / "child", f"--init {project}/run --steps 1")
    assert score(capsys, child, "--score", recut(project, tmp_path))["trained_on"] == 1

    encoder = train("pretrain_ssl", project, tmp_path / "encoder", "--steps 1")
    tuned = train("train_ctc", blobs, tmp_path / "tuned", f"--init {encoder} --steps 1")
    result = score(capsys, tuned, "--score", tmp_path / "t.csv")
    assert (result["trained_on"], result["flattered_by"]) == (0, {"pretraining": 1})


def test_training_does_not_validate_on_what_its_init_was_trained_on(project, tmp_path):
    held = table(tmp_path / "v.csv", [(project / "0.wav", 0, 1.1, SPOKEN[0])])
    prepare(
        table(tmp_path / "t.csv", [(project / "2.wav", 3.6, 4.4, SPOKEN[1])]), "--val", held, out=tmp_path / "speech"
    )
    with pytest.raises(SystemExit, match="trained on all its validation clips"):
        train("train_ctc", tmp_path, tmp_path / "run", f"--init {project}/run --steps 1")


@pytest.mark.slow
def test_an_older_checkpoint_and_its_children_say_that_they_cannot_tell(project, blobs, tmp_path, capsys):
    old = ROOT / "tests/released/v2/ctc.pt"
    for model in old, train("train_ctc", blobs, tmp_path / "run", f"--init {old} --steps 1"):
        capsys.readouterr()
        assert infer.load(model).score(project / "speech")["trained_on"] is None
        assert "cannot tell" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("script, column", [("train_ctc", "text"), ("train_caption", "caption")])
def test_what_is_private_lies_beside_best_pt_and_not_in_it(script, column, corpus, tmp_path):
    rows = [(corpus / f"{i}.wav", f"Zacharias {SPOKEN[0]}") for i in range(12)]
    source, blob = table(tmp_path / "t.csv", rows, f"audio,{column}"), tmp_path / "blob"
    prepare(source, "--drop", "Zacharias", out=blob)
    run = train(script, tmp_path, tmp_path / "run", f"--data {blob} --steps 1")
    digests = [preprocess.load(blob).sound(i).digest.to_bytes(8, "little", signed=True) for i in range(12)]
    assert all(digest in (run / "data-record.pt").read_bytes() for digest in digests)
    secrets = [*digests, b"Zacharias", b".wav", corpus.name.encode(), SPOKEN[0].encode()]
    assert not any(secret in (run / "best.pt").read_bytes() for secret in secrets)

    assert "Zacharias" in str(infer.load(run).network.spec)  # so that scores follow the same rules
    assert infer.load(run).score(source)["trained_on"] == len(preprocess.load(blob).split("train"))
    assert infer.load(shutil.copy(run / "best.pt", tmp_path)).score(source)["trained_on"] is None


def test_validation_is_never_split_off_from_corrected_drafts(corpus, tmp_path):
    rows = [(corpus / f"{i}.wav", SPOKEN[0], "true" * (i >= 3)) for i in range(40)]
    kept, _ = prepare(table(tmp_path / "t.csv", rows, "audio,text,corrected_draft"), out=tmp_path / "blob")
    assert [row.get("corrected_draft") for row in kept if row["split"] == "val"] == [None]


# ---- Drafts


def draft(ctc_run, folder, form, seed=50):
    """A draft that has been copied, alone and under another name, beside its recording."""
    audio = talk(folder / "copied/story.wav", seed)
    infer.main([str(ctc_run), str(audio), "--format", form, "--out", str(folder / "drafts")])
    return Path(shutil.copy(folder / f"drafts/story{formats.SUFFIXES[form]}", folder / "copied"))


def authors(source):
    return {clip.author for clip in Corpus().add(source)}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["eaf", "textgrid", "srt", "vtt"])
def test_a_draft_knows_who_wrote_it_wherever_it_is(form, ctc_run, tmp_path):
    path = draft(ctc_run, tmp_path, form)
    path.write_text(path.read_text(), "utf-16", newline="\r\n")  # opened and saved
    assert authors(path.parent) == {Author.DRAFT}
    with pytest.raises(preprocess.InputError, match="cannot judge a model"):
        infer.load(ctc_run).score(path.parent)
    path.write_text(path.read_text("utf-16").replace("bad", "dab"))
    is_by_utterance = form in ("eaf", "textgrid")
    assert authors(path.parent) == {Author.CORRECTED, Author.DRAFT if is_by_utterance else Author.CORRECTED}
    assert infer.load(ctc_run).score(path.parent)["flattered_by"] == {"drafts": 1 if is_by_utterance else 2}


def test_a_textgrid_stays_a_draft_when_an_editor_saves_it_without_its_words(ctc_run, tmp_path):
    path = draft(ctc_run, tmp_path, "textgrid")
    grid = textgrid.openTextgrid(path, includeEmptyIntervals=True)
    grid.removeTier("words")
    grid.save(path, "short_textgrid", includeBlankSpaces=True)
    assert authors(path) == {Author.DRAFT}


def test_plain_text_is_known_by_its_folder(ctc_run, tmp_path):
    infer.main([str(ctc_run), str(talk(tmp_path / "story.wav", 50)), "--out", str(tmp_path)])
    assert authors(tmp_path) == {Author.DRAFT}
    (tmp_path / "story.txt").write_text("put right")
    assert authors(tmp_path) == {Author.CORRECTED}


@pytest.mark.parametrize("form", ["eaf", "textgrid"])
def test_an_emptied_utterance_stays_empty_and_needs_no_tier(form, ctc_run, tmp_path):
    path = draft(ctc_run, tmp_path, form)
    path.write_text(path.read_text().replace(SPOKEN[0], ""))
    assert [clip.texts for clip in Corpus(tiers=["words"]).add(path)] == [[SPOKEN[1]]]
    path.write_text(path.read_text().replace(SPOKEN[1], ""))
    assert Corpus().add(path) == []


def test_words_that_alone_were_corrected_are_not_lost(ctc_run, tmp_path):
    path = draft(ctc_run, tmp_path, "eaf")
    path.write_text(path.read_text().replace(">bad<", ">dab<"))
    assert [(clip.texts, clip.author) for clip in Corpus().add(path)][0] == (["ab cd dab"], Author.CORRECTED)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["story-corrected.eaf", "story.srt", "../elsewhere/story.srt"])
def test_a_draft_never_beats_a_person(name, ctc_run, tmp_path):
    path = draft(ctc_run, tmp_path, "eaf")
    mine = path.read_text().replace("bad", "mine") if ".eaf" in name else "1\n00:00:00,0 --> 00:00:01,1\nab cd mine"
    lay_out(path.parent, {name: mine})
    if "elsewhere" in name:
        shutil.copy(path.with_suffix(".wav"), tmp_path / "elsewhere")
    rows, _ = prepare(tmp_path, out=tmp_path / "blob")
    assert "ab cd mine" in [row["text"] for row in rows]
    assert not any(row.get("model_labelled") for row in rows)


def test_drafts_of_one_recording_count_once(ctc_run, tmp_path):
    audio = talk(tmp_path / "story.wav", 50)
    formats = ["--format", "eaf", "--format", "textgrid"]
    for out in "first", "second":
        infer.main([str(ctc_run), str(audio), *formats, "--out", str(tmp_path / out)])
        path = tmp_path / out / "story.eaf"
        path.write_text(path.read_text().replace("bad", out).replace("dac", out))
    rows, report = prepare(tmp_path / "first", tmp_path / "second", out=tmp_path / "blob")
    assert [row["text"] for row in rows] == ["ab cd second", "second ab"] and "later-drafts" in report["rules"]
    rows, _ = prepare(tmp_path / "first", tmp_path / "second", "--without", "later-drafts", out=tmp_path / "blob")
    assert "first ab" in [row["text"] for row in rows]


@pytest.mark.slow
def test_a_comparison_and_its_report_are_said_in_words(ctc_run, tmp_path, capsys):
    path = draft(ctc_run, tmp_path, "eaf")
    path.write_text(path.read_text().replace("bad", "dab"))
    page = tmp_path / "errors.html"
    infer.main([str(ctc_run), "--score", str(path), "--compare", str(ctc_run), "--report", str(page)])
    said = capsys.readouterr().err
    assert "the same number of words wrong" in said and f"wrote {page}" in said


@pytest.mark.parametrize("value", ["1.0", "WAHR", "VRAI", "y", "x"])
def test_model_labelled_as_spreadsheets_write_it(value, tmp_path):
    lay_out(tmp_path, {"a.wav": None, "t.csv": f"audio,text,model_labelled\na,x,{value}\na,y,0.0"})
    assert [clip.author for clip in Corpus().add(tmp_path / "t.csv")] == [Author.MODEL, Author.PERSON]
    lay_out(tmp_path, {"t.csv": "audio,text,model_labelled\na,x,perhaps"})
    with pytest.raises(preprocess.InputError, match="write true or false"):
        Corpus().add(tmp_path / "t.csv")


# ---- Splits


def speakers_table(folder, names):
    rows = [(talk(folder / f"{i}.wav", i), 0, 1.1, SPOKEN[0], name) for i, name in enumerate(names)]
    return table(folder / "t.csv", rows, "audio,start,end,text,speaker")


def test_the_training_copy_goes(tmp_path):
    source = speakers_table(tmp_path, "abcd")
    rows, report = prepare(source, "--val", held_copy(tmp_path), out=tmp_path / "blob")
    assert [(Path(row["audio"]).stem, row["split"]) for row in rows] == [
        *zip("123", ["train"] * 3, strict=True),
        ("copy", "val"),
    ]
    assert list(report["left_out"].values()) == [[f"{source}:2"]]


def held_copy(folder):
    shutil.copy(folder / "0.wav", folder / "copy.wav")
    return table(folder / "v.csv", [("copy.wav", 0.1, 1.3, SPOKEN[0])])


def test_test_clips_are_in_no_other_split(tmp_path):
    audio = talk(tmp_path / "a.wav", 0)
    rows = [(audio, 0, 1.1, "ab", split) for split in ("train", "val", "test")] + [(audio, 3.6, 4.4, "ab", "train")]
    stored, _ = prepare(table(tmp_path / "t.csv", rows, "audio,start,end,text,split"), out=tmp_path / "blob")
    assert [(row["start"], row["split"]) for row in stored] == [(0, "test"), (3.6, "train")]


def test_a_captioned_track_is_on_one_side_under_any_name(tmp_path):
    shutil.copy(talk(tmp_path / "a.wav", 0), tmp_path / "b.wav")
    rows = [
        ("a.wav", 0, 1, "x", "train"),
        ("b.wav", 3.6, 4.4, "y", "val"),
        (talk(tmp_path / "c.wav", 1), 0, 1, "z", "train"),
    ]
    stored, _ = prepare(table(tmp_path / "t.csv", rows, "audio,start,end,caption,split"), out=tmp_path / "blob")
    assert [row["text"] for row in stored] == ["y", "z"]


def test_speakers_are_merged_and_named_and_no_name_is_none(tmp_path, capsys):
    names = ["Ann Lee", "ann_lee", "7", "007", "", "unknown"] + ["Zoë"] * 14
    rows, report = prepare(speakers_table(tmp_path, names), out=tmp_path / "blob")
    assert [row["speaker"] for row in rows[:6]] == ["Ann Lee", "Ann Lee", "7", "7", "", ""]
    (held,) = {row["speaker"] for row in rows if row["split"] == "val"}
    assert held in ("Ann Lee", "7")
    assert f"validation: 2 clips, all of the speech of {held}" in capsys.readouterr().out


def test_shared_speakers_are_named(tmp_path):
    _, report = prepare(speakers_table(tmp_path, ["Ann"] * 10), out=tmp_path / "blob")
    assert "shares speakers with training (Ann)" in report["validation"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "folders, held_out",
    [
        ("Anna Dev", ""),
        ("anna ben val", ""),
        ("train/Anna train/Dev", ""),
        ("Anna Dev_Patel test", "test"),
        ("Dev Train", "Dev"),
        ("clips val", "val"),
        ("dev-clean test-clean", "dev-clean test-clean"),
    ],
)
def test_a_person_called_dev_is_no_split(folders, held_out, tmp_path):
    lay_out(tmp_path, {f"{folder}/a.wav": None for folder in folders.split()})
    held = [Path(clip.audio).parent.name for clip in Corpus().add(tmp_path) if clip.split in ("val", "test")]
    assert held == held_out.split()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["test.csv", "held-out"])
def test_a_test_set_stays_one_unless_told(source, ctc_run, tmp_path):
    lay_out(tmp_path, {f"held-out/{i}.txt": "ab" for i in range(90, 100)})
    audios = [talk(tmp_path / f"held-out/{i}.wav", i) for i in range(90, 100)]
    table(tmp_path / "test.csv", [(audio, "ab") for audio in audios], "audio,text")
    prepare(tmp_path / source, out=tmp_path / "speech")
    assert infer.load(ctc_run).score(tmp_path / "speech")["clips"] == 10
    with pytest.raises(SystemExit, match="--ignore-splits"):
        train("train_ctc", tmp_path, tmp_path / "run")
    rows, _ = prepare(tmp_path / source, "--ignore-splits", out=tmp_path / "speech")
    assert {row["split"] for row in rows} == {"train", "val"}


# ---- Nothing in a folder is hidden in silence

TRANSCRIBED = {
    f"{name}.{suffix}": text for name in ("a", "b", "deeper/c") for suffix, text in [("wav", None), ("txt", "ab")]
}


@pytest.mark.slow
@pytest.mark.parametrize("notes", ["a.wav,check this", "a.wav,ab", "a.wav,x\nb.wav,y\ndeeper/c.wav,z"])
def test_a_table_of_notes_is_refused_and_both_ways_on_work(notes, tmp_path):
    lay_out(tmp_path, TRANSCRIBED | {"todo.csv": f"file,text\n{notes}"})
    with pytest.raises(preprocess.InputError, match="move the table away"):
        Corpus().add(tmp_path)
    assert len(Corpus().add(tmp_path / "todo.csv")) == len(notes.splitlines())
    (tmp_path / "todo.csv").unlink()
    assert len(Corpus().add(tmp_path)) == 3


def test_what_an_index_leaves_out_is_named(tmp_path, capsys):
    lay_out(tmp_path, TRANSCRIBED | {"bare.wav": None, "metadata.csv": "file,text\na.wav,Ab."})
    assert len(Corpus().add(tmp_path)) == 1
    messages = capsys.readouterr().err
    assert "other transcripts lie there too" in messages
    assert "3 recordings (b.wav, bare.wav, c.wav)" in messages


@pytest.mark.slow
@pytest.mark.parametrize("job", ["--audit {}", "{} --format jsonl", "{} --format clips --min-score 0"])
def test_our_own_output_hides_nothing(job, ctc_run, tmp_path, capsys):
    lay_out(tmp_path, TRANSCRIBED)
    infer.main([str(ctc_run), *job.format(tmp_path).split()])
    lay_out(tmp_path, {"printed.jsonl": capsys.readouterr().out, "a.txt": "mended"})
    rows, _ = prepare(tmp_path, out=tmp_path / "blob")
    assert [row["text"] for row in rows] == ["mended", "ab", "ab"]


@pytest.mark.parametrize("mark, author", [("model_labelled", Author.MODEL), ("corrected_draft", Author.CORRECTED)])
def test_segments_have_the_author_of_their_recording(mark, author, tmp_path):
    recording = {"audio": "a.wav", mark: True, "segments": [{"start": 0, "end": 1, "text": "ab"}]}
    lay_out(tmp_path, {"a.wav": None, "t.json": json.dumps([recording])})
    assert [clip.author for clip in Corpus().add(tmp_path / "t.json")] == [author]


@pytest.mark.parametrize("speakers, n_kept", [("AB", 2), ("AA", 1), (["A", ""], 1), (["", "B"], 1)])
def test_drafted_speech_counts_once_but_two_speakers_may_overlap(speakers, n_kept, tmp_path):
    talk(tmp_path / "talk.wav", seed=0)
    rows = [("talk.wav", 0, 1.1, "ab cd bad", speakers[0], True), ("talk.wav", 0.2, 0.9, "cd", speakers[1], True)]
    source = table(tmp_path / "t.csv", rows, "audio,start,end,text,speaker,model_labelled")
    assert len(prepare(source, "--val-fraction", 0, out=tmp_path / "blob")[0]) == n_kept
