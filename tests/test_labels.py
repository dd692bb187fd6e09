"""No wrong labels from ordinary files. Where a file is refused, the advice is followed."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pympi
import pytest
import soundfile
from helpers import WORDS, beeps, lay_out, prepare
from praatio import textgrid

from nanoaudio import infer
from nanoaudio.console import InputError
from nanoaudio.corpora import Corpus
from nanoaudio.textfiles import read_lines


@pytest.fixture
def labels(tmp_path):
    """The rows of the blob that these files give."""

    def rows(files, *flags):
        lay_out(tmp_path / "in", files)
        return prepare(tmp_path / "in", "--val-fraction", 0, *flags, out=tmp_path / "out")[0]

    return rows


def column(rows, name="text"):
    return [row[name] for row in rows]


def srt(*cues):
    return "".join(f"{i + 1}\n00:00:00,{3 * i}00 --> 00:00:00,{3 * i + 3}00\n{cue}\n\n" for i, cue in enumerate(cues))


def grid(tmp_path, tiers, start=0, end=1.5):
    """Each tier is a name and its intervals. Names may repeat."""
    document = textgrid.Textgrid()
    for number, (_, intervals) in enumerate(tiers):
        document.addTier(textgrid.IntervalTier(f"tier{number}", intervals, start, end))
    document.save(str(tmp_path / "grid"), "long_textgrid", True)
    text = (tmp_path / "grid").read_text("utf-8")
    for number, (name, _) in enumerate(tiers):
        text = text.replace(f"tier{number}", name)
    return text


# ---- Marks


@pytest.mark.slow
@pytest.mark.parametrize(
    "mark", ["xxx", "XXXX", "[inaudible 00:12]", "<unk>", "(unclear)", "(( ))", "???", "/RD-NAME-2/"]
)
def test_a_clip_with_untranscribed_speech_is_left_out(mark, labels):
    files = {"a.wav": None, "a.txt": f"ab {mark} cd", "b.wav": None, "b.txt": "ab cd"}
    assert column(labels(files), "audio")[0].endswith("b.wav")
    assert len(labels(files)) == 1


def test_dropping_such_a_mark_keeps_its_clip(labels):
    assert column(labels({"a.wav": None, "a.txt": "ab <unk> cd"}, "--drop", "<unk>")) == ["ab cd"]


@pytest.mark.parametrize(
    "text", ["what?", "maxxx", "a pause", "pause", "(unknown to me, and to all of my many friends)"]
)
def test_words_are_no_marks(text, labels):
    assert len(labels({"a.wav": None, "a.txt": text})) == 1


@pytest.mark.parametrize("pause", ["sil", "sp", "<p:>", "silent", "(0.4)"])
def test_pauses_part_an_aligners_words(pause, labels, tmp_path):
    words = [(0, 0.2, "ab"), (0.2, 0.4, "cd"), (0.4, 0.8, pause), (0.8, 1.1, "bad")]
    assert column(labels({"a.wav": None, "a.TextGrid": grid(tmp_path, [("words", words)])})) == ["ab cd", "bad"]


@pytest.mark.parametrize("first, label", [("it", "it was a silent night and all of the town"), ("sil", "was a")])
def test_a_word_that_looks_like_a_pause_stays_in_a_tier_of_words(first, label, labels, tmp_path):
    said = [first, "was", "a", "silent" if first == "it" else "calm", *"night and all of the town was asleep".split()]
    words = [(i / 8, (i + 1) / 8, word) for i, word in enumerate(said)]
    assert labels({"a.wav": None, "a.TextGrid": grid(tmp_path, [("words", words)])})[0]["text"].startswith(label)


@pytest.mark.parametrize("other, is_kept", [("ab cd", False), ("7", True)])
def test_a_zero_is_a_turn_with_no_words_unless_numbers_are_spoken(other, is_kept, labels):
    rows = labels({"a.wav": None, "a.txt": "0", "b.wav": None, "b.txt": other})
    assert ("0" in column(rows)) == is_kept


# ---- Text that is not the speech


@pytest.mark.slow
@pytest.mark.parametrize("form", ["[{}]: ", "({}) ", "<{}> ", "*{}:\t", "{}: ", "【{}】"])
@pytest.mark.parametrize("kind", ["subtitles", "table"])
def test_a_name_in_any_wrapping_is_the_speakers(form, kind, labels):
    texts = [form.format(name) + text for name, text in [("Ann", "ab"), ("Bo_2", "cd"), ("Ann", "bad")]]
    table = "start,end,text\n" + "".join(f"0.{3 * i},0.{3 * i + 3},{text}\n" for i, text in enumerate(texts))
    rows = labels({"a.wav": None} | ({"a.srt": srt(*texts)} if kind == "subtitles" else {"a.csv": table}))
    assert column(rows) == ["ab", "cd", "bad"]
    assert column(rows, "speaker") == ["Ann", "Bo_2", "Ann"]


STYLES = "[Script Info]\n" + "".join(
    f"Dialogue: 0,0:00:00.{3 * i}0,0:00:00.{3 * i + 3}0,{style},,0,0,0,,{text}\n"
    for style, texts in {"Said": ["ab", "cd", "bad"], "Spanish": ["uno", "dos", "tres"]}.items()
    for i, text in enumerate(texts)
)


@pytest.mark.parametrize("name, text", [("a.srt", srt("ab\nда", "cd\nнет", "bad\nтри")), ("a.ass", STYLES)])
def test_a_translation_stops_for_a_choice(name, text, labels):
    with pytest.raises(SystemExit, match="--tier"):
        labels({"a.wav": None, name: text})
    assert " ".join(column(labels({}, "--tier", 1))) == "ab cd bad"


def test_a_translation_in_the_same_script_is_told_by_its_words(tmp_path):
    rng = np.random.default_rng(0)

    def read(second_language):
        lines = [[" ".join(rng.choice(words, 3)) for words in (WORDS, second_language)] for _ in range(8)]
        cues = "".join(f"00:0{i},0 --> 00:0{i},5\n{first}\n{second}\n\n" for i, (first, second) in enumerate(lines))
        return Corpus().add(lay_out(tmp_path, {"a.wav": None, "a.srt": cues}))

    assert len(read(WORDS)) == 8
    with pytest.raises(InputError, match="second line"):
        read(["uno", "dos", "tres"])


def test_a_sentence_with_each_word_highlighted_in_turn_is_one_clip(labels):
    (row,) = labels({"a.wav": None, "a.srt": srt("<u>ab</u> cd bad", "ab <u>cd</u> bad", "ab cd <b>bad</b>")})
    assert (row["text"], row["start"], row["end"]) == ("ab cd bad", 0, 0.9)


# ---- A file is what it holds


@pytest.mark.parametrize("name", ["a.txt", "a.srt", "a.lab"])
def test_a_textgrid_under_another_suffix(name, labels, tmp_path):
    assert column(labels({"a.wav": None, name: grid(tmp_path, [("tx", [(0, 1, "ab cd")])])})) == ["ab cd"]


def test_plain_text_named_as_an_elan_file_is_refused(labels):
    with pytest.raises(SystemExit, match=r"found no text for 1 recording.* \S+a\.eaf"):
        labels({"a.wav": None, "a.eaf": "ab cd"})


@pytest.mark.parametrize(
    "text", ["@UTF8\n@Begin\n*MOT:\tab cd .", "\\ref 1\n\\tx ab cd\n\\ft go", "<?xml version='1.0'?>\n<a>ab</a>"]
)
def test_syntax_is_no_label(text, labels, capsys):
    with pytest.raises(SystemExit):
        labels({"a.wav": None, "a.txt": text})
    assert "syntax of another format" in capsys.readouterr().err


def test_json_in_a_text_file_is_read_as_json(labels):
    segments = {"segments": [{"start": 0.0, "end": 1.0, "text": "ab cd"}]}
    assert column(labels({"a.wav": None, "a.txt": json.dumps(segments, indent=1)})) == ["ab cd"]


def test_a_table_in_a_text_file_asks_for_its_columns(labels):
    with pytest.raises(SystemExit, match="--text-column, --start-column and --end-column"):
        labels({"a.wav": None, "a.txt": "Line\tT0\tSaid\tT1\n1\t0.0\tab\t0.5\n2\t0.5\tcd\t1.0"})
    assert column(labels({}, *"--text-column Said --start-column T0 --end-column T1".split())) == ["ab", "cd"]


def test_a_list_in_a_cell_is_no_label(labels, capsys):
    with pytest.raises(SystemExit):
        labels({"a.wav": None, "t.csv": 'audio,text\na.wav,"[""ab"", ""cd""]"'})
    assert "one row for each clip" in capsys.readouterr().err


def test_praats_trigraphs_are_letters(labels, tmp_path, capsys):
    typed = r'\nga m\swi t\sha\:f f\u"nf \V^e\T^a\-5'
    assert column(labels({"a.wav": None, "a.TextGrid": grid(tmp_path, [("tx", [(0, 1, typed)])])})) == [
        "ŋa məi tʃaː fünf ⱱe̝a˥"
    ]
    with pytest.raises(SystemExit):
        labels({"a.TextGrid": grid(tmp_path, [("tx", [(0, 1, r"a\qq")])])})
    assert "Convert to Unicode" in capsys.readouterr().err


def test_one_stray_byte_names_its_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("příliš žluťoučký kůň\n".encode() * 2 + b"it\x92s\n")
    for encoding in None, "utf-8":
        with pytest.raises(InputError, match="a.txt:3: not text"):
            read_lines(tmp_path / "a.txt", encoding)


def test_a_given_encoding_wins(tmp_path):
    (tmp_path / "a.txt").write_bytes("学习".encode("gbk"))  # which is valid UTF-8 too
    assert read_lines(tmp_path / "a.txt", "gbk") == ["学习"]


def test_a_hub_set_with_classes_and_the_times_of_its_recordings(labels, tmp_path):
    audio = (lay_out(tmp_path, {"a.wav": None}) / "a.wav").read_bytes()
    rows = {"audio": [{"bytes": audio, "path": "a.wav"}], "label": [1], "begin_time": [60.0], "end_time": [61.5]}
    about = {"info": {"features": {"label": {"names": ["ab", "cd"], "_type": "ClassLabel"}}}}
    table = pyarrow.table(rows | {"made": pyarrow.array([1], pyarrow.timestamp("ns"))})
    (tmp_path / "in").mkdir()
    pyarrow.parquet.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(about)}), tmp_path / "in/t.parquet"
    )
    (row,) = labels({})
    assert (row["text"], row["seconds"]) == ("cd", 1.5)


# ---- Clocks


def test_a_textgrid_that_kept_its_times_is_moved_back(labels, tmp_path):
    text = grid(tmp_path, [("tx", [(0.5, 1.1, "ab"), (1.2, 2, "cd")])], start=0.5, end=2)
    assert column(labels({"a.wav": None, "a.TextGrid": text}), "start") == pytest.approx([0, 0.7])


def test_times_that_count_from_elsewhere_are_refused(labels, capsys, tmp_path):
    (tmp_path / "in").mkdir()
    soundfile.write(tmp_path / "in/a.wav", beeps("ab cd bad dac " * 4), 16_000)
    with pytest.raises(SystemExit, match="only 0 of 3"):
        labels({"a.csv": "start,end,text\n2.5,4,ab\n4,5.5,cd\n5.5,8,bad"})
    assert "count the times from its start" in capsys.readouterr().err


# ---- Text nearby


def test_transcripts_in_a_folder_of_their_own_are_found(labels):
    assert column(labels({"wav/p1/a.wav": None, "wav/p2/b.wav": None, "txt/p1/a.txt": "ab", "txt/p2/b.txt": "cd"})) == [
        "ab",
        "cd",
    ]


def test_text_that_belongs_to_no_recording_is_named(labels):
    assert column(labels({"a.wav": None, "b.wav": None, "README.txt": "sounds"})) == ["", ""]
    with pytest.raises(SystemExit, match="story.txt.*--kind audio"):
        labels({"notes/story.txt": "ab cd"})
    assert column(labels({}, "--kind", "audio")) == ["", ""]


def test_a_transport_stream_is_a_recording(ctc_run, tmp_path, capsys):
    infer.main([str(ctc_run), str(lay_out(tmp_path, {"a.ts": None}))])
    assert capsys.readouterr().out == "ab cd bad dac\n"


# ---- Ways through


def eaf_with(tmp_path, media, speakers):
    eaf = pympi.Eaf()
    for name in media:
        eaf.add_linked_file(name, f"./{name}", "audio/*")
    for i, name in enumerate(speakers):
        eaf.add_tier(name, part=name)
        eaf.add_annotation(name, 700 * i, 700 * (i + 1), "ab")
    eaf.to_file(str(tmp_path / "new.eaf"))
    return (tmp_path / "new.eaf").read_bytes()


def test_each_speaker_is_cut_from_their_own_microphone(labels, tmp_path):
    media = ["mic_1.wav", "mic_2.wav"]
    with pytest.raises(SystemExit, match="name each tier's participant as their recording"):
        labels(dict.fromkeys(media) | {"talk.eaf": eaf_with(tmp_path, media, ["Ann", "Bob"])})
    rows = labels({"talk.eaf": eaf_with(tmp_path, media, ["mic_2", "mic_1"])})
    assert [audio[-9:] for audio in column(rows, "audio")] == media[::-1]
    rows = labels({}, "--without", "own-microphones")
    assert [row["audio"][-9:] for row in rows if row["text"]] == [media[0]] * 2


def test_a_missing_recording_is_named_and_elans_media_folder_is_searched(labels, tmp_path, capsys):
    with pytest.raises(SystemExit):
        labels({"notes/talk.eaf": eaf_with(tmp_path, ["02 MASTER.wav"], ["Ann"])})
    assert "put 02 MASTER.wav" in capsys.readouterr().err
    assert column(labels({"Media/02 MASTER.wav": None})) == ["ab"]


def test_two_tiers_of_one_name_are_chosen_by_number(labels, tmp_path):
    text = grid(tmp_path, [("tx", [(0, 1, "ab cd")]), ("tx", [(0, 1, "bad dac")])])
    with pytest.raises(SystemExit, match="name or number"):
        labels({"a.wav": None, "a.TextGrid": text}, "--tier", "tx")
    assert column(labels({}, "--tier", 2)) == ["bad dac"]


def test_a_listener_may_share_the_talkers_boundaries(labels, tmp_path):
    text = grid(tmp_path, [("Ann", [(0, 0.7, "ab cd bad dac"), (0.7, 1.5, "cd ab")]), ("Bob", [(0, 0.6, "ab")])])
    assert len(labels({"a.wav": None, "a.TextGrid": text}, "--tier", "Ann", "--tier", "Bob")) == 3


# ---- The last net


@pytest.mark.slow
def test_labels_on_the_wrong_clips_stop_the_command(labels, tmp_path):
    (tmp_path / "in").mkdir()
    rng = np.random.default_rng(0)
    said = [" ".join(rng.choice(WORDS, 1 + i % 6)) for i in range(48)]
    for i, text in enumerate(said):
        soundfile.write(tmp_path / f"in/{i}.wav", beeps(text, i), 16_000)
    assert len(labels({f"{i}.txt": text for i, text in enumerate(said)})) == 48
    with pytest.raises(SystemExit, match="do not fit their audio.*--without fit-check"):
        labels({f"{i}.txt": said[i - 2] for i in range(48)}, "--min-kept", 0)
    assert labels({}, "--without", "fit-check")


@pytest.mark.parametrize("n_words, is_refused", [(14, False), (30, True)])
def test_fast_speech_passes_and_impossible_speech_does_not(n_words, is_refused, labels, capsys):
    files = {"a.wav": None, "a.txt": "ab " * n_words}
    if is_refused:
        with pytest.raises(SystemExit, match="characters a second"):
            labels(files)
    else:
        labels(files)
        assert "too long" not in capsys.readouterr().err


def test_the_alphabet_that_is_printed_is_the_models(labels, capsys):
    labels({"a.wav": None, "b.wav": None, "t.csv": "audio,text,split\na.wav,p\u0303a b,train\nb.wav,za,test"})
    out, err = capsys.readouterr()
    assert "alphabet (5): ␣ a b p ◌\u0303\n" in out
    assert "only held-out clips have z" in err
