from nanoaudio.inference import analysis


def test_error_analysis():
    report = analysis.report(["a b c", "", "d e"], ["a x c", "oh", "d"], list("123"), ["p", "p", "q"], details=5)
    assert [report[key] for key in ("substitutions", "deletions", "insertions", "wer")] == [1, 1, 1, 0.6]
    assert report["speakers"] == {"p": 2 / 3, "q": 0.5} and report["wer_interval"][0] < 0.6 < report["wer_interval"][1]
    assert {"reference": "b", "hypothesis": "x", "count": 1} in report["confusions"]
    assert report["worst"][2]["hyp"] == "d *"


def test_character_confusions():
    report = analysis.report(["čas má", "čaj"], ["casmá", "caj"], ["1", "2"], ["", ""], details=5)
    assert [tuple(row.values()) for row in report["character_confusions"]] == [("č", "c", 2), (" ", "*", 1)]


def test_a_difference_is_told_from_noise():
    def verdict(first, second):
        return analysis.difference(["a"] * len(first), list(first), list(second))["wer"]

    assert verdict("x" * 60 + "a" * 40, "x" * 50 + "a" * 50)["more_than_noise"]  # it mends ten clips and spoils none
    assert not verdict("x" * 60 + "a" * 40, "a" * 50 + "x" * 50)["more_than_noise"]  # the same totals, by luck
    assert verdict("xx", "aa") == {"difference": -1, "interval": [-1, -1], "more_than_noise": False}
