"""Subtitles give the words that were spoken in each cue's time, and nothing else."""

import html

import pytest
from helpers import lay_out
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio.corpora import Corpus


@pytest.fixture
def read(tmp_path):
    lay_out(tmp_path, {"a.wav": None})

    def read(text, name="a.srt"):
        return Corpus().add(lay_out(tmp_path, {name: text}) / "a.wav")

    return read


def srt(*bodies, lasting=1):
    cues = [f"{i + 1}\n00:00:{i:02},000 --> 00:00:{i + lasting:02},000\n{body}\n" for i, body in enumerate(bodies)]
    return "\n".join(cues)


def texts(clips):
    return [clip.texts[0] for clip in clips]


words = st.sampled_from(["go", "да", "你好", "שלום", "42", "x<y", "< z >", "a --> b", "&", "10:30"])
bodies = st.lists(st.lists(words, min_size=1, max_size=3).map(" ".join), min_size=1, max_size=2)


@pytest.mark.slow
@given(
    st.lists(bodies, min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["\n", "\n\n"]),
    st.sampled_from(["{}", "<i>{}</i>", '<font color="red">{}</font>', "{{\\an8}}{}"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
@settings(max_examples=60)
def test_cues_read_back(read, cues, is_vtt, newline, between_lines, markup, encoding):
    blocks = ["WEBVTT"] if is_vtt else []
    for i, lines in enumerate(cues):
        body = between_lines.join(markup.format(html.escape(line) if is_vtt else line) for line in lines)
        if is_vtt:
            blocks += [f"cue {i}\n00:{2 * i:02}.000 --> 00:{2 * i + 1:02}.500 line:0\n{body}", "NOTE a remark"]
        else:
            blocks += [f"{i + 1}\n00:00:{2 * i:02},000 --> 00:00:{2 * i + 1:02},500\n{body}"]
    clips = read("\n\n".join(blocks).replace("\n", newline).encode(encoding))
    expected = [([" ".join(lines)], 2 * i, 2 * i + 1.5) for i, lines in enumerate(cues)]
    assert [(clip.texts, clip.start, clip.end) for clip in clips] == expected


pieces = ["00:01,0", "00:02.5", "9", " --> ", "\n", "\n\n", "\t", "<", ">", "<rt>", "(", "]", "A: ", "x", "WEBVTT"]


@pytest.mark.slow
@given(st.lists(st.sampled_from(pieces), max_size=20), st.sampled_from(["", "00:00,0 --> 00:01,0\n"]))
@settings(max_examples=60)
@pytest.mark.parametrize("name", ["a.srt", "a.txt"])
def test_rubbish_gives_sound_clips_or_none(read, name, parts, head):
    for clip in read(head + "".join(parts), name):
        assert clip.end is None or 0 <= clip.start < clip.end


@pytest.mark.parametrize(
    "cues, expected",
    [
        (["<ruby>漢<rp>(</rp><rt>かん</rt><rp>)</rp>字<rt>じ</ruby>"], ["漢字"]),
        (["if a <b and c> d<br>then"], ["if a <b and c> d then"]),
        (["[music]", "(door\nslams)\n- go", "（笑）はい"], ["go", "はい"]),
        (["NARRATOR: go", "he said: stop", "at 10:30"], ["go", "he said: stop", "at 10:30"]),
        (["Ann Example: go", "on", "on and on", ">> Ann Example: stop"], ["go", "on", "on and on", "stop"]),
        (["Дана: go", "on", "Ли: no", "so"] * 3, ["go", "on", "no", "so"] * 3),
        (["田中：はい", "佐藤：いいえ", "田中：ええ"], ["はい", "いいえ", "ええ"]),
        (["HE SAID: GO", "NOW"], ["HE SAID: GO", "NOW"]),
        (["a b", "a b\nc", "c\nd", "d\nd", "d\ne"], ["a b", "c", "d", "d", "e"]),
        (["a", "a b", "a b c"], ["a", "b", "c"]),
        (["no", "no", "no"], ["no", "no", "no"]),
    ],
)
def test_only_speech_is_kept(read, cues, expected):
    assert texts(read(srt(*cues))) == expected


def test_names_become_speakers(read):
    assert [clip.speaker for clip in read(srt("ANN: a", "<v Bo>b", "ANN: c\nCY: d"))] == ["ANN", "Bo", ""]


def test_cues_that_linger_end_at_the_next(read):
    assert [(clip.start, clip.end) for clip in read(srt("a", "b", "c", lasting=2))] == [(0, 1), (1, 2), (2, 4)]


def test_people_who_talk_at_once_keep_their_times(read):
    assert [clip.end for clip in read(srt("<v A>a", "<v B>b", lasting=2))] == [2, 3]


def test_a_bad_time_costs_one_cue(read):
    assert texts(read(srt("a", "b", "c").replace("00:00:01,000 -->", "00:00:0x,000 -->"))) == ["a", "c"]


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.sbv", "0:00:00.500,0:00:01.000\na,\nb"),
        ("a.ass", "[Events]\nDialogue: 0,0:00:00.50,0:00:01.00,Default,,0,0,0,,{\\i1}a,\\Nb"),
    ],
)
def test_other_formats(read, name, text):
    assert [(clip.texts, clip.start, clip.end) for clip in read(text, name)] == [(["a, b"], 0.5, 1)]
