import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import ROOT, beeps

from nanoaudio import infer
from nanoaudio.corpora import Clip
from nanoaudio.inference import report
from nanoaudio.inference.scoring import Evaluation
from nanoaudio.inference.sources import Labelled

MARKUP = "<img src=x onerror=alert(1)>&amp;"
# Runs in a page that frames the report, which allows no script of its own.
PROBE = """<iframe src="report.html" width=900></iframe><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  document.body.textContent = JSON.stringify({
    seconds: all("audio").map(player => player.duration),
    directions: all("article td").map(cell => frames[0].getComputedStyle(cell).direction),
    marked: all("mark mark").map(mark => mark.textContent),
    images: all("img").length,
    text: page.body.textContent,
  });
};
</script>"""


def write(path, pairs, audio):
    clips = [Clip(MARKUP, MARKUP, speaker=f"{MARKUP}{i}") for i in range(len(pairs))]
    references, texts = map(list, zip(*pairs, strict=True))
    evaluation = Evaluation(
        Labelled(MARKUP, clips, lambda clip: (audio, None)), clips, is_trained_on=[False] * len(clips)
    )
    path.write_text(report.page(evaluation, references, [report.Candidate(MARKUP, texts)], None), "utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_plays_the_clips_and_shows_text_as_text(tmp_path):
    write(tmp_path / "report.html", [(MARKUP, "x"), ("كتب الولد", "كتب البلد"), ("fine", "fine")], beeps("ab cd bad"))
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "probe.html").as_uri(),
    ]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", page, re.DOTALL)[1]))
    assert seen["seconds"] == pytest.approx([1.1, 1.1], abs=0.2)
    assert seen["directions"] == ["ltr", "ltr", "rtl", "rtl"] and seen["marked"] == ["و", "ب"]
    assert seen["images"] == 0 and seen["text"].count(MARKUP) >= 6


@pytest.mark.slow
def test_the_page_is_bounded(tmp_path, monkeypatch):
    n_clips = report.MAX_CLIPS
    monkeypatch.setattr(report, "MAX_CLIPS", 2)
    noise = np.random.default_rng(0).uniform(-1, 1, 100 * 16_000)
    write(tmp_path / "r.html", [("aab " * 500, "aac " * 500)] * 5, noise)
    page = (tmp_path / "r.html").read_text("utf-8")
    assert page.count("<audio") == 2 and len(page) / 2 * n_clips < 10e6 and "<img" not in page


@pytest.mark.slow
def test_two_models_side_by_side(ctc_run, corpus, tmp_path, capsys):
    page, table = tmp_path / "r.html", str(corpus / "speech.csv")
    untrained = ROOT / "tests/released/v1/ctc.pt"
    infer.main(f"{untrained} --compare {ctc_run} --score {table} --split train --report {page}".split())
    scores = json.loads(capsys.readouterr().out)
    gain = scores["compared"]["less_first"]["wer"]
    assert gain["difference"] == pytest.approx(scores["compared"]["wer"] - scores["wer"], abs=1e-3)
    without_audio = re.sub(r'base64,[^"]*', "", page.read_text())
    assert gain["more_than_noise"]
    assert all(words in without_audio for words in ("B gets fewer words", "more than chance", "B heard", "s7"))
    page.write_text("my notes")
    with pytest.raises(SystemExit, match="--overwrite"):
        infer.main([str(ctc_run), "--audit", table, "--report", str(page)])
