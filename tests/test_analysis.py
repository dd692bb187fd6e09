from nanoaudio import analysis


def test_error_analysis():
    report = analysis.report(["a b c", "", "d e"], ["a x c", "oh", "d"], list("123"), ["p", "p", "q"], details=5)
    assert [report[key] for key in ("substitutions", "deletions", "insertions", "wer")] == [1, 1, 1, 0.6]
    assert report["speakers"] == {"p": 2 / 3, "q": 0.5} and report["wer_interval"][0] < 0.6 < report["wer_interval"][1]
    assert {"reference": "b", "hypothesis": "x", "count": 1} in report["confusions"]
    assert report["worst"][2]["hyp"] == "d *"
