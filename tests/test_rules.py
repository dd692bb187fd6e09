"""Every rule that changes a label is reported, and can be turned off. The audio is beeps, and only stands in."""

import json
import re
import shlex
import unicodedata
from collections import Counter

import numpy as np
import pytest
import regex
import soundfile
from helpers import ROOT, WORDS, beeps, lay_out, prepare, train
from hypothesis import given, settings
from hypothesis import strategies as st
from test_labels import column, grid, srt

from nanoaudio import infer, preprocess
from nanoaudio.alphabet import RULES, RULES_VERSION, Rulebook, normalise
from nanoaudio.blobs import choices


@pytest.fixture
def blob_of(tmp_path):
    """The labels and the report that a table of these texts gives."""

    def run(texts, *flags):
        rows = [json.dumps({"audio": f"{i}.wav", "text": text}) for i, text in enumerate(texts)]
        lay_out(tmp_path / "in", {f"{i}.wav": None for i in range(len(texts))} | {"t.jsonl": "\n".join(rows)})
        rows, report = prepare(tmp_path / "in/t.jsonl", "--val-fraction", 0, *flags, out=tmp_path / "out")
        return column(rows), report

    return run


def advice(stop, flag):
    """The words of a flag, as a message gives them."""
    return shlex.split(re.search(rf"""{flag}[ =]("[^"]*"|'[^']*'|[^\s,]+)""", str(stop))[0])


# ---- The account

pieces = st.sampled_from(
    "<b> </b> [x] <um> &amp; Ã© İ I ﬁ ’ ʼ ˥ \u200b \u0301 《かな》 漢 Ꭰ ß ـ (a) : -".split() + [" "]
)
any_script = st.lists(pieces | st.text(max_size=4), max_size=8).map("".join)


def characters(texts):
    return Counter("".join(unicodedata.normalize("NFC", " ".join(texts)).split()))


@pytest.mark.slow
@given(
    st.lists(any_script, min_size=1, max_size=4), st.text(max_size=2), st.sets(st.sampled_from(list(RULES)), max_size=2)
)
@settings(max_examples=300)
def test_each_character_that_a_label_loses_is_accounted_for(texts, keep, without):
    book = Rulebook({"version": RULES_VERSION, "keep": keep, "without": without, "replace": ["ß=ss"], "drop": ["x"]})
    labels = [book.normalise(text, "somewhere") for text in texts]
    written, left = characters(texts), characters(labels)
    for name, acts in book.account().items():
        assert name not in without and acts["examples"][0]["before"] != acts["examples"][0]["after"]
        written.update({character: n for character, n in acts["added"].items() if not character.isspace()})
        left.update({character: n for character, n in acts["removed"].items() if not character.isspace()})
    assert written == left


@given(
    st.text(st.characters(categories=["L", "M"]), min_size=1).map(lambda word: unicodedata.normalize("NFC", f"a{word}"))
)
def test_letters_and_marks_are_never_changed_or_parted(word):
    rules = {"keep_case": True, "without": ["letter-shapes", "double-encoding"]}
    assert normalise(word, **rules) == word or regex.search(r"\P{L}\p{Variation_Selector}", word)


def test_the_report_accounts_for_a_subtitle_from_its_file_to_its_label(tmp_path, capsys):
    cues = ["ANN: <i>Ab</i> (sighs) cd!", "ANN: ﬁ [door] xxx", "- Bad’s {x}"]
    rows, report = prepare(lay_out(tmp_path / "in", {"a.wav": None, "a.srt": srt(*cues)}), out=tmp_path / "out")
    written, left = characters(cues), characters(column(rows))
    for acts in report["rules"].values():
        written += characters(Counter(acts["added"]).elements())
        left += characters(Counter(acts["removed"]).elements())
    assert column(rows) == ["ab cd", "bad's"] and written == left
    assert re.search(r"markup \(1\).*\n.*a.srt:2: 'ANN: <i>Ab</i> .*' -> 'ANN: Ab ", capsys.readouterr().err)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule, text, label, label_without",
    [
        ("double-encoding", "cafÃ© a", "café a", "cafã a"),
        ("readings", "漢《かん》", "漢", "漢 かん"),
        ("infixes", "s<um>ulat", "sumulat", "s ulat"),
        ("notes", "ab [cd]", "ab", "ab cd"),
        ("letter-shapes", "ﬁn", "fin", "ﬁn"),
        ("turkish-i", "Işık", "ışık", "işık"),
        ("capitals", "Ab", "ab", "Ab"),
        ("punctuation", "ab.", "ab", "ab."),
        ("speaker-names", "[Ann]: ab", "ab", "ab"),
        ("pause-marks", "sil", None, "sil"),
        ("unclear-marks", "ab xxx", None, "ab xxx"),
        ("too-much-text", "abcd " * 30, None, " ".join(["abcd"] * 30)),
    ],
)
def test_a_rule_is_reported_and_can_be_turned_off(rule, text, label, label_without, blob_of):
    texts = [text, "cd dac", "dac cd"]
    labels, report = blob_of(texts, "--remove=©")
    assert labels[:-2] == [label] * bool(label)
    assert report["rules"][rule]["count"] == 1 and report["rules"][rule]["examples"][0]["place"].endswith("t.jsonl:1")
    labels, report = blob_of(texts, "--remove=©", "--without", rule)
    assert labels[0] == label_without and rule not in report["rules"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule, files",
    [
        ("texts-elsewhere", {"wav/a.wav": None, "txt/a.txt": "ab", "wav/b.wav": None, "wav/b.txt": "ab"}),
        ("moved-paths", {"a.wav": None, "b.wav": None, "t.csv": "audio,text\n/gone/a.wav,ab\nb,cd"}),
        ("time-units", {"a.wav": None, "t.csv": "audio,start,end,text\na,0,1,ab\na,200,700,ab\na,700,1400,cd"}),
        ("near-names", {"a.wav": None, "b.wav": None, "t.csv": "audio,text\nA.mp3,ab\nb,cd"}),
        ("thousands", {"a.wav": None, "t.csv": "audio;start_ms;end_ms;text\na;0;500.5;ab\na;600;1,400;cd"}),
        ("repeated-cues", {"a.wav": None, "a.srt": srt("ab", "ab cd", "ab cd bad")}),
        ("lingering-cues", {"a.wav": None, "a.srt": "0:00.0 --> 0:00.9\nab\n\n0:00.5 --> 0:01.2\ncd"}),
        ("sound-descriptions", {"a.wav": None, "a.srt": srt("ab (cd)")}),
        ("speaker-spellings", {"a.wav": None, "b.wav": None, "t.csv": "audio,text,speaker\na,ab,Ann\nb,cd,ANN"}),
        ("joined-words", {"a.wav": None, "a.txt": "w\tAnn\t0.0\t0.3\tab\nw\tAnn\t0.3\t0.6\tcd"}),
        (
            "split-names",
            {"train/a.wav": None, "train/a.txt": "ab", "test/b.wav": None, "test/b.txt": "cd"},
        ),
        ("dev-as-a-name", {"Anna/a.wav": None, "Anna/a.txt": "ab", "Dev/b.wav": None, "Dev/b.txt": "cd"}),
        ("rival-texts", {"a.wav": None, "b.wav": None, "t.csv": "audio,text\na,ab\na,cd\nb,ab"}),
    ],
)
def test_a_rule_of_reading_is_reported_and_can_be_turned_off(rule, files, tmp_path):
    source = [lay_out(tmp_path / "in", files), "--min-kept", 0, "--without", "files-check"]
    rows, report = prepare(*source, out=tmp_path / "out")
    rows_without, report_without = prepare(*source, "--without", rule, out=tmp_path / "out")
    assert rule in report["rules"] and rule not in report_without["rules"] and rows != rows_without


@pytest.mark.parametrize(
    "rule, text, flag",
    [
        ("encodings", "привет, как дела у тебя сегодня".encode("cp1251"), "--encoding"),
        ("word-tiers", b"tx\tAnn\t0.0\t1.2\tab cd\nwords\tAnn\t0.0\t0.6\tab\nwords\tAnn\t0.6\t1.2\tcd", "--tier"),
        ("speaker-tiers", b"A\tAnn\t0.0\t0.6\tab\nB\tBo\t0.6\t1.2\tcd", "--tier"),
        ("known-tables", b"a|ab cd|ab cd", "--text-column"),
    ],
)
def test_without_a_guess_about_a_file_the_command_asks(rule, text, flag, tmp_path, capsys):
    source = lay_out(tmp_path / "in", {"a.wav": None})
    (source / ("metadata.csv" if rule == "known-tables" else "a.txt")).write_bytes(text)
    assert prepare(source, out=tmp_path / "out")[1]["rules"][rule]["count"] == 1
    with pytest.raises(SystemExit) as stop:
        prepare(source, "--without", rule, out=tmp_path / "out")
    assert flag in str(stop.value) + capsys.readouterr().err


def test_xxx_is_a_number_beside_other_roman_numerals(blob_of):
    assert blob_of(["ab XXX", "cd", "dac"])[0] == ["cd", "dac"]
    assert blob_of(["ab XXX", "cd XIX", "dac xxx", "dac"])[0] == ["ab xxx", "cd xix", "dac"]


def test_channels_are_counted_from_one_by_a_rule(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([beeps("ab", 0), beeps("cd", 1)], 1), 16_000)
    (tmp_path / "t.csv").write_text("audio,channel,text\na,1,ab\na,2,cd")
    rows, report = prepare(tmp_path / "t.csv", "--val-fraction", 0, out=tmp_path / "on")
    assert column(rows, "channel") == [0, 1] and "channels-from-one" in report["rules"]
    rows, _ = prepare(tmp_path / "t.csv", "--val-fraction", 0, "--without", "channels-from-one", out=tmp_path / "off")
    assert column(rows, "channel") == [1]


def test_a_moved_recording_is_counted_once(tmp_path):
    source = lay_out(tmp_path / "in", {"a.wav": None, "t.csv": "/gone/a,ab"})
    assert prepare(source, out=tmp_path / "out")[1]["rules"]["moved-paths"]["count"] == 1


def test_the_manual_lists_every_rule():
    manual = (ROOT / "docs/text.md").read_text("utf-8")
    assert not [name for name in RULES if f"`{name}`" not in manual]


# ---- Real words


@pytest.mark.slow
@pytest.mark.parametrize(
    "texts",
    [
        ["aç", "sil", "dur", "sil", "geri", "sil"],
        ["bunu sil", "sil", "onu aç"],
        ["no to yyy tak", "nie wiem"],
        ["他说：我们明天去", "今天很好", "他说：不要等", "我们回家", "山上有树"],
        ["قال: نذهب غدا", "الجو جميل", "قال: لا تنتظر", "نعود"],
    ],
)
def test_words_are_taken_for_no_mark_and_no_name(texts, blob_of, tmp_path):
    expected = [re.sub("[:：] ?", " ", text) for text in texts]
    assert blob_of(texts)[0] == expected
    cues = "".join(f"0:00.{2 * i}0 --> 0:00.{2 * i + 1}5\n{text}\n\n" for i, text in enumerate(texts[:5]))
    source = lay_out(tmp_path / "subtitles", {"a.wav": None, "a.srt": cues})
    rows, _ = prepare(source, "--without", "fit-check", out=tmp_path / "out")
    assert column(rows) == expected[:5] and not any(column(rows, "speaker"))


def test_yyy_is_a_mark_beside_chats_other_marks(blob_of):
    assert blob_of(["ab yyy", "ab xxx", "ab", "cd"])[0] == ["ab", "cd"]


def test_dropping_a_marks_brackets_does_not_make_it_a_word(blob_of):
    assert blob_of(["ab [UNCLEAR]", "ab [cd]"], "--drop", "[][]")[0] == ["ab cd"]


# ---- Questions


@pytest.mark.slow
@pytest.mark.parametrize("word", ["!nari", "ta:ku", "ka'", "=ba", "ma^", "|xam", "/xam", "?aba", "ni-ta", "a\ue000"])
def test_a_sign_of_words_stops_for_a_choice(word, blob_of):
    texts = [f"{word} ab", f"cd {word} ab", f"ab {word}"]
    with pytest.raises(SystemExit, match="look like letters: .*as in ") as stop:
        blob_of(texts)
    assert blob_of(texts, *advice(stop.value, "--keep"))[0] == texts
    assert blob_of(texts, *advice(stop.value, "--remove"))[0] == list(map(normalise, texts))


def test_a_colon_that_ends_many_words_stops_for_a_choice(blob_of):
    with pytest.raises(SystemExit, match="as in ta:"):
        blob_of(["ab ta: ku", "cd ka: mi", "ab nu: ab"])


def test_punctuation_asks_nothing(blob_of):
    texts = ["¿Ab, «cd»?", 'Ab: "Cd!" Bad…', "A well-known ab — cd's.", "你好，世界。", "हम घर। ab 5%"]
    assert not [warning for warning in blob_of(texts)[1]["warnings_on_reading"]]


@pytest.mark.parametrize("text", ["ᎣᏏᏲ ᏙᎯᏧ", "kRSNa rAma"])
def test_capitals_that_spell_stop_for_a_choice(text, blob_of):
    with pytest.raises(SystemExit, match="--keep-case"):
        blob_of([text])
    assert blob_of([text], "--keep-case")[0] == [text]
    assert blob_of([text], "--without", "case-check")[0] == [text.lower()]


def test_spoken_words_in_brackets_stop_for_a_choice(blob_of):
    texts = ["ab [cd] bad", "cd [dac] ab", "dac [bad ab] cd"]
    with pytest.raises(SystemExit, match="ordinary words in brackets") as stop:
        blob_of(texts)
    assert blob_of(texts, *advice(stop.value, "--without"))[0] == ["ab cd bad", "cd dac ab", "dac bad ab cd"]
    assert blob_of(["ab [noise]", "cd [laughs]", "[door] bad"])[0] == ["ab", "cd", "bad"]


def test_a_phoneticians_brackets_stop_for_a_choice(blob_of):
    texts = ["[kʷʰa ku]", "[ŋa ba]", "[mi tu]"]
    with pytest.raises(SystemExit, match="in brackets") as stop:
        blob_of(texts)
    assert blob_of(texts, *advice(stop.value, "--without"))[0] == ["kʷʰa ku", "ŋa ba", "mi tu"]


def test_many_texts_that_may_start_with_a_name_stop_for_a_choice(blob_of):
    texts = ["田中：はい", "そうです"] * 3
    with pytest.raises(SystemExit, match="start with 田中") as stop:
        blob_of(texts)
    assert blob_of(texts, *advice(stop.value, "--drop"))[0][0] == "はい"
    assert blob_of(texts, *advice(stop.value, "--without"))[0][0] == "田中 はい"


def test_kept_digits_are_letters(blob_of):
    assert "digits" in blob_of(["ma1 7a"])[1]["warnings"][0]
    assert not blob_of(["ma1 7a"], "--keep", "17")[1]["warnings"]


# ---- Look-alikes, and --replace


@pytest.mark.slow
@pytest.mark.parametrize(
    "texts",
    [["یک کتاب", "يك كتاب"], ["цӏа ду", "цIа ду"], ["нана хи", "нанa хи"], ["puaʻa", "pua’a"], ["și așa", "şi aşa"]],
)
def test_look_alikes_are_named_with_a_way_to_make_them_one(texts, blob_of):
    warnings = blob_of(texts)[1]["warnings_on_reading"]
    labels, report = blob_of(texts, *(word for warning in warnings for word in advice(warning, "--replace")))
    assert labels[0] == labels[1] and not report["warnings_on_reading"]


@pytest.mark.parametrize("texts", [["sır bir", "kız iki", "ılık ikisi"], ["a cop", "сор и ара"], ["él 10 lol"]])
def test_letters_of_their_own_are_no_look_alikes(texts, blob_of):
    assert not blob_of(texts)[1]["warnings_on_reading"]


def test_replacing_twice_changes_nothing(blob_of):
    assert blob_of(["Cara chap oe=u"], "--replace", "c=ch", "--replace", "oe=u", "--replace", "==")[0] == [
        "chara chap uu"
    ]
    with pytest.raises(SystemExit, match="changes j again"):
        blob_of(["ab"], "--replace", "dj=j", "--replace", "j=y")


def test_choices_mean_the_same_beside_one_another(blob_of):
    assert blob_of(["Işık Şu"], "--without", "capitals", "--replace", "ş=ș")[0] == ["Ișık Şu"]
    assert blob_of(["don't ‘a’ b."], "--keep-punctuation", "--remove='")[0] == ["don't a b."]


# ---- Remembering


def test_a_tier_is_remembered_by_its_name_and_a_new_one_replaces_it(tmp_path):
    tiers = [("english", [(0, 1, "go")]), ("tx", [(0, 1, "ab")])]
    first = lay_out(tmp_path / "first", {"a.wav": None, "a.TextGrid": grid(tmp_path, tiers)})
    second = lay_out(tmp_path / "second", {"a.wav": None, "a.TextGrid": grid(tmp_path, tiers[::-1])})
    prepare(first, "--tier", 2, out=tmp_path / "one")
    assert column(prepare(second, "--like", tmp_path / "one", out=tmp_path / "two")[0]) == ["ab"]
    prepare(second, "--like", tmp_path / "one", "--tier", "english", out=tmp_path / "two")
    assert column(prepare(first, "--like", tmp_path / "two", out=tmp_path / "three")[0]) == ["go"]


@pytest.mark.slow
def test_scores_and_the_next_round_need_no_flag_again(tmp_path):
    for folder, seeds in {"first": range(4), "second": range(4, 6)}.items():
        for i in seeds:
            tiers = [("tx", [(0, 1.4, "Xb cd- secret")]), ("french", [(0, 1.4, "bon jour")])]
            lay_out(tmp_path / folder, {f"{i}.TextGrid": grid(tmp_path, tiers)})
            soundfile.write(tmp_path / folder / f"{i}.wav", beeps("ab cd bad dac", i), 16_000)
    flags = "--tier tx --keep=- --replace x=a --drop secret --without pause-marks".split()
    prepare(tmp_path / "first", *flags, out=tmp_path / "speech")
    run = train("train_ctc", tmp_path, tmp_path / "run", "--steps 2 --language-model false")
    assert infer.load(run).score(tmp_path / "second")["words"] == 4
    assert b"secret" not in (run / "best.pt").read_bytes()

    expected = preprocess.load(tmp_path / "speech").rules
    for like in tmp_path / "speech", run:
        rows, _ = prepare(tmp_path / "second", "--like", like, out=tmp_path / "more")
        assert column(rows) == ["ab cd-"] * 2 and preprocess.load(tmp_path / "more").rules == expected
    choices.note_model(tmp_path / "second", run)
    assert column(prepare(tmp_path / "second", "--remove=-", out=tmp_path / "more")[0]) == ["ab cd"] * 2
    with pytest.raises(SystemExit, match="--tier"):
        prepare(tmp_path / "second", "--like", "none", out=tmp_path / "more")


@pytest.mark.parametrize(
    "flags",
    [
        "--tier tx",
        "--text-column said",
        "--keep=- --kind audio",
        "--without capital",
        "--replace ab",
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, tmp_path):
    source = lay_out(tmp_path / "in", {"a.wav": None, "a.txt": "ab"})
    with pytest.raises(SystemExit, match=f"error: {flags.split()[0].partition('=')[0]} "):
        prepare(source, *flags.split(), out=tmp_path / "out")


def test_an_idle_share_for_validation_is_named(corpus, tmp_path, capsys):
    source = lay_out(tmp_path / "in", {"a.wav": None, "a.txt": "ab"})
    prepare(corpus / "speech.csv", "--val", source, "--val-fraction", 0.2, out=tmp_path / "out")
    assert "--val-fraction has no effect" in capsys.readouterr().err


# ---- Files


@pytest.mark.slow
@pytest.mark.parametrize(
    "files, named",
    [
        ({"pauses/a.txt": "0 7\n191 211", "said/a.words": "ab"}, "pauses/a.txt.*said/a.words"),
        ({"pauses/a.txt": "0 7\n191 211"}, "pauses/a.txt"),
        ({"wav/a.json": '{"transcript": "ab"}', "wav/a.md": "ab"}, "a.json.*a.md"),
        ({"f0/a.txt": "time f0\n0.01 120\n0.02 121"}, "f0/a.txt"),
        ({"lab/a.lab": "0 2500000 sil\n2500000 5000000 a"}, "lab/a.lab"),
        ({"said/a.txt": "ab", "english/a.txt": "go"}, "english/a.txt.*said/a.txt"),
        ({"txt/train.yaml": "- {wav: a.wav}", "txt/train.eng": "ab"}, "train.eng.*train.yaml"),
        ({"wav/b.wav": None, "wav/b.txt": "ab", "wav/a final.txt": "ab"}, "a final.txt"),
    ],
)
def test_unused_text_beside_bare_audio_stops_the_command(files, named, tmp_path):
    source = lay_out(tmp_path / "in", files | {"wav/a.wav": None})
    with pytest.raises(SystemExit, match=f"{named}.*audio,text"):
        prepare(source, out=tmp_path / "out")
    assert "" in column(prepare(source, "--without", "files-check", out=tmp_path / "out")[0])


def test_a_table_may_name_transcripts_of_any_suffix(tmp_path):
    source = lay_out(tmp_path / "in", {"a.wav": None, "said/a.words": "ab", "t.csv": "audio,text\na.wav,said/a.words"})
    assert column(prepare(source, out=tmp_path / "out")[0]) == ["ab"]


def test_two_folders_of_tiers_for_one_recording_stop_the_command(tmp_path):
    text = grid(tmp_path, [("tx", [(0, 1, "ab")])])
    source = lay_out(tmp_path / "in", {"wav/a.wav": None, "said/a.TextGrid": text, "english/a.TextGrid": text})
    with pytest.raises(SystemExit, match="english/a.TextGrid and .*said/a.TextGrid both"):
        prepare(source, out=tmp_path / "out")
    assert len(prepare(source / "said", out=tmp_path / "out")[0]) == 1


# ---- Audio


@pytest.mark.slow
def test_prompts_with_room_noise_around_them_fit_their_labels(tmp_path):
    rng = np.random.default_rng(0)
    for i in range(60):
        text = " ".join(rng.choice(WORDS, 4 + i % 3 if i % 2 else 1))
        audio = np.pad(beeps(text, i), (0, 0 if i % 2 else rng.integers(16_000, 80_000)))
        lay_out(tmp_path / "in", {f"{i}.txt": text})
        soundfile.write(tmp_path / f"in/{i}.wav", audio + rng.normal(0, 0.003, len(audio)), 16_000)
    assert len(prepare(tmp_path / "in", out=tmp_path / "out")[0]) == 60


def test_clips_that_overlap_are_not_held_out(tmp_path):
    rows = "".join(f"\n{i},0,0.9,ab\n{i},{0.3 if i else 0.9},1.5,cd" for i in range(8))
    source = lay_out(tmp_path / "in", {f"{i}.wav": None for i in range(8)} | {"t.csv": "audio,start,end,text" + rows})
    rows, report = prepare(source, "--val-fraction", 0.5, out=tmp_path / "out")
    assert {row["audio"][-5:] for row in rows if row["split"] == "val"} == {"0.wav"}
    assert report["rules"]["overlaps"]["count"] == 7 and len(rows) == 16


@pytest.mark.slow
def test_lossy_copies_of_training_clips_are_no_clean_test(tmp_path):
    for i in range(30):
        lay_out(tmp_path, {f"{folder}/{i}.txt": "ab cd" for folder in ("heard", "copied", "new")})
        audio = np.pad(beeps("ab cd", i), (0, 37 * i))
        soundfile.write(tmp_path / f"heard/{i}.wav", audio, 16_000)
        soundfile.write(tmp_path / f"copied/{i}.ogg", audio, 16_000)
        soundfile.write(tmp_path / f"new/{i}.wav", audio[5:], 16_000)
    prepare(tmp_path / "heard", "--val-fraction", 0, out=tmp_path / "speech")
    model = infer.load(train("train_ctc", tmp_path, tmp_path / "run", "--steps 2 --language-model false"))
    assert model.score(tmp_path / "copied")["flattered_by"] == {"copies": 30}
    assert model.score(tmp_path / "new")["flattered_by"] == {}
