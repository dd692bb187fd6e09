"""ELAN and Praat files, as independent libraries and infer.py write them."""

import pympi
import pytest
from helpers import lay_out
from hypothesis import given, settings
from hypothesis import strategies as st
from praatio import textgrid

from nanoaudio.console import InputError
from nanoaudio.corpora import Author, Corpus
from nanoaudio.timing import editors

ANN = [(0, 2, 'say "a" b'), (4, 6, "ʔa ŋ")]
BO = [(2, 4, "yes")]
WORDS = [(0, 0.4, "say"), (0.4, 0.8, "a"), (0.8, 1.2, "b"), (4, 4.4, "ʔa"), (4.4, 4.8, "ŋ")]
FRENCH = [(0, 2, "dis"), (4, 6, "ceci")]


def write_textgrid(folder, tiers, form="long_textgrid"):
    grid = textgrid.Textgrid()
    for name, intervals in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, intervals, 0, 6))
    grid.addTier(textgrid.PointTier("marks", [(1, "x")], 0, 6))
    grid.save(str(folder / "talk.TextGrid"), form, includeBlankSpaces=True)
    return folder / "talk.TextGrid"


def write_utf16_textgrid(folder, tiers):
    path = write_textgrid(folder, tiers, "short_textgrid")
    path.write_text(path.read_text("utf-8"), "utf-16")
    return path


def elan_document(tiers):
    document = pympi.Eaf()
    for name, intervals in tiers.items():
        document.add_tier(name)
        for start, end, text in intervals:
            document.add_annotation(name, round(1000 * start), round(1000 * end), text)
    return document


def write_eaf(folder, tiers):
    document = elan_document(tiers)
    document.add_linked_file("file:///C:/gone/talk.wav", "../gone/talk.wav", "audio/x-wav")
    document.to_file(str(folder / "talk.eaf"))
    return folder / "talk.eaf"


every_format = pytest.mark.parametrize("write", [write_textgrid, write_utf16_textgrid, write_eaf])


@pytest.fixture
def folder(tmp_path):
    return lay_out(tmp_path, {"talk.wav": None})


def intervals(source, *tiers):
    return [(clip.start, clip.end, *clip.texts) for clip in Corpus(tiers=tiers).add(source)]


@every_format
def test_a_tier_for_each_speaker_needs_no_flag(folder, write):
    path = write(folder, {"Ann": ANN, "Bo": BO, "spare": []})
    for source in folder, path, folder / "talk.wav":
        assert intervals(source) == sorted(ANN + BO)
    assert [clip.speaker for clip in Corpus().add(folder)] == ["Ann", "Bo", "Ann"]


@every_format
@pytest.mark.parametrize("name", ["words", "mots"])
def test_word_times_are_not_read_twice(folder, write, name):
    assert intervals(write(folder, {name: WORDS, "Ann": ANN})) == ANN


@pytest.mark.slow
@every_format
@pytest.mark.parametrize(
    "name, other", [("French", FRENCH), ("notes", BO), ("segs", [(0.5, 0.6, "s"), (0.6, 0.7, "e")])]
)
@pytest.mark.parametrize("own", ["Ann", "words"])
def test_different_things_are_never_mixed(folder, write, name, other, own):
    write(folder, {own: ANN, name: other})
    with pytest.raises(InputError, match=f"(?s)--tier.*'{own}' \\(2\\): 'say.*'{name}'"):
        Corpus().add(folder)
    assert intervals(folder, own) == ANN
    assert not Corpus(wants_text=False).add(folder)[0].texts


def test_chosen_tiers_must_exist_and_differ(folder):
    path = write_textgrid(folder, {"Ann": ANN, "French": FRENCH})
    with pytest.raises(InputError, match="(?s)talk.TextGrid.*no text in a tier Cy.*'French'"):
        intervals(path, "Cy")
    with pytest.raises(InputError, match="the same speech"):
        intervals(path, "*")


def test_words_are_joined_between_pauses(folder):
    path = write_textgrid(folder, {"Ann - words": WORDS, "Ann - phones": [(0, 0.1, "s")]})
    assert intervals(path, "words") == [(0, 1.2, "say a b"), (4, 4.8, "ʔa ŋ")]


def test_dependent_tiers_take_their_parents_times(folder):
    document = elan_document({})
    document.add_linguistic_type("line", "Symbolic_Association", timealignable=False)
    for speaker, spoken in {"Ann": ANN, "Bo": BO}.items():
        document.add_tier(f"ref@{speaker}")
        for kind in "tx", "ft":
            document.add_tier(f"{kind}@{speaker}", "line", f"ref@{speaker}")
        for start, end, text in spoken:
            document.add_annotation(f"ref@{speaker}", 1000 * start, 1000 * end, "001")
            document.add_ref_annotation(f"tx@{speaker}", f"ref@{speaker}", 1000 * start + 1, text)
            document.add_ref_annotation(f"ft@{speaker}", f"ref@{speaker}", 1000 * start + 1, "translated")
    document.to_file(str(folder / "talk.eaf"))
    with pytest.raises(InputError, match="--tier"):
        Corpus().add(folder)
    assert intervals(folder, "tx") == sorted(ANN + BO)
    assert [clip.speaker for clip in Corpus(tiers=["tx@*"]).add(folder)] == ["Ann", "Bo", "Ann"]


def test_stale_links_offsets_and_slots_with_no_time(tmp_path):
    document = elan_document({"Ann": [(0, 1, "a"), (1, 2, "b")]})
    first, second = (list(entry) for entry in document.tiers["Ann"][0].values())
    document.timeslots[first[1]] = None
    document.tiers["Ann"][0][list(document.tiers["Ann"][0])[1]] = (first[1], *second[1:])
    document.add_linked_file("file:///D:/gone/tape%201.wav", mimetype="audio/x-wav", time_origin=500)
    document.to_file(str(lay_out(tmp_path, {"tape 1.wav": None, "tape 2.wav": None}) / "story.eaf"))
    clips = Corpus().add(tmp_path)
    assert [(clip.audio[-10:], clip.start, clip.end, clip.texts) for clip in clips] == [
        ("tape 1.wav", 0.5, 2.5, ["a b"]),
        ("tape 2.wav", 0, None, []),
    ]


def test_xml_entities_are_not_expanded(folder):
    text = write_eaf(folder, {"Ann": BO}).read_text("utf-8").replace("yes", "&e;")
    text = text.replace("<ANNOTATION_DOCUMENT", '<!DOCTYPE d [<!ENTITY e "no">]><ANNOTATION_DOCUMENT')
    with pytest.raises(InputError, match="talk.eaf: it declares XML entities"):
        Corpus().add(lay_out(folder, {"talk.eaf": text}) / "talk.eaf")


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_textgrid, write_eaf])
def test_a_file_cut_short_anywhere_is_refused(folder, write):
    path = write(folder, {"Ann": ANN})
    whole = path.read_text("utf-8").strip()

    @given(st.integers(0, len(whole) - 2))
    @settings(max_examples=25)
    def check(length):
        path.write_text(whole[:length], "utf-8")
        with pytest.raises(InputError, match=path.name):
            Corpus().add(path)

    check()


def test_corrected_drafts_read_back_with_no_flag(folder):
    words = [{"word": word, "start": start, "end": end, "confidence": 1} for start, end, word in WORDS[:3]]
    utterances = [{"start": 0, "end": 1.25, "text": "all put right", "words": words}]
    corrected = editors.Transcript(utterances, author=Author.CORRECTED)
    drafts = {
        "out/2020/story.eaf": editors.eaf(corrected, folder / "talk.wav", folder / "out/2020"),
        "talk.TextGrid": editors.textgrid(corrected, 1.5),
    }
    lay_out(folder, drafts)
    for source in folder / "out", folder / "talk.TextGrid":
        assert intervals(source) == [(0, 1.25, "all put right")]


def test_words_with_no_pause_are_joined_only_up_to_a_length(tmp_path):
    rows = [f"words\tAnn\t{i / 4:.2f}\t{(i + 1) / 4:.2f}\tab" for i in range(100)]
    clips = Corpus().add(lay_out(tmp_path, {"a.wav": None, "a.txt": "\n".join(rows)}))
    assert [clip.end - clip.start for clip in clips] == [15, 10]
