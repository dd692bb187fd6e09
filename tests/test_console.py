"""Messages, and how commands end."""

import os
import sys

import pytest
import torch

from nanoaudio import console


@pytest.mark.parametrize("fate", ["broken", "closed", "absent"])
def test_work_goes_on_without_standard_error(fate, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stream:  # closing it would fail if a message were still waiting in its buffer
        if fate == "closed":
            stream.close()
        monkeypatch.setattr(sys, "stderr", None if fate == "absent" else stream)
        done = []
        for item in console.progress(range(3), "working", 3):
            console.say("saving")
            done.append(item)
    assert done == [0, 1, 2]


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_lack_of_memory_is_one_line(allocate):
    with pytest.raises(SystemExit, match="^error: out of memory"), console.as_a_command():
        allocate(2**58)


def test_windows_lack_of_memory_is_known_in_any_language():
    assert console.is_out_of_memory(OSError("Die Auslagerungsdatei ist zu klein. (os error 1455)"))


def test_our_own_mistakes_keep_their_traceback():
    with pytest.raises(RuntimeError, match="size"), console.as_a_command():
        torch.ones(2) + torch.ones(3)


def test_a_command_counts_what_it_would_say_of_many_files(capsys):
    @console.as_a_command()
    def main():
        for number in range(1000):
            console.say_or_count(f"warning: {number}.wav: it is 0.{number} s short; read as far as it goes")
        console.say_or_count("warning: z.wav: silent; check it")

    for _ in range(2):  # each command starts afresh
        main()
        lines = capsys.readouterr().err.splitlines()
        assert len(lines) == 7 and "z.wav" in lines[5] and "995 more" in lines[6]


def test_a_files_name_cannot_steer_the_terminal(capsys):
    @console.as_a_command()
    def main():
        console.say("warning: a\x1b[2J.wav")
        raise console.InputError("b\x1b[2J.wav: no such file")

    with pytest.raises(SystemExit, match=r"b\\x1b\[2J"):
        main()
    assert capsys.readouterr().err == "warning: a\\x1b[2J.wav\n"
