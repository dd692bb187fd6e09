"""Whole files, and only our own."""

import os
import shutil

import pytest
import torch

from nanoaudio import storage
from nanoaudio.console import InputError


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_only_our_unchanged_files_may_be_replaced(size, tmp_path):
    path = tmp_path / "a" / "talk.eaf"
    storage.guard_outputs([path])
    path.parent.mkdir()
    path.write_bytes(bytes(size))
    with pytest.raises(InputError, match="talk.eaf would be overwritten"):
        storage.guard_outputs([path])
    storage.record_outputs([path, tmp_path / "absent"])
    copy = shutil.copytree(path.parent, tmp_path / "b", copy_function=shutil.copy) / path.name
    storage.guard_outputs([path, copy])

    renamed = shutil.copy(path, path.with_name("mine.eaf"))
    copy.write_bytes(bytes(size // 2) + b"x" + bytes(size // 2 - 1))
    assert storage.foreign_files([path, renamed, copy, tmp_path]) == [renamed, copy, tmp_path]
    storage.guard_outputs([copy], overwrite=True)


def test_a_file_is_recorded_before_it_appears(tmp_path, monkeypatch):
    path, rename = tmp_path / ("n" * 255), os.replace

    def rename_and_die(source, target):
        rename(source, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", rename_and_die)
    with pytest.raises(KeyboardInterrupt), storage.replacing(path, record=True) as file:
        file.write(b"ours")
    (tmp_path / "plain").touch()
    assert not storage.foreign_files([path])
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_half_a_line_in_the_ledger_costs_nothing(tmp_path):
    (tmp_path / storage.LEDGER).write_text("0123abc")
    with storage.replacing(tmp_path / "a.txt", record=True) as file:
        file.write(b"ours")
    assert not storage.foreign_files([tmp_path / "a.txt"])


def test_locking_clears_only_our_partial_files(tmp_path):
    mine = [tmp_path / ".thesis.docx.partial", tmp_path / ".thesis.2024.partial"]
    for path in mine:
        path.touch()
    killed = storage.replacing(tmp_path / "last.pt")
    killed.__enter__().close()
    assert len(list(tmp_path.glob(".*.partial"))) == 3
    with storage.locked(tmp_path):
        assert set(tmp_path.glob(".*.partial")) == set(mine)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("unable to mmap 9 bytes: Cannot allocate memory (12)")])
def test_lack_of_memory_is_not_called_damage(error, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    storage.save_tensors(tmp_path / "a.pt", "blob", 1, {})
    monkeypatch.setattr(torch, "load", fail)
    with pytest.raises(InputError, match="not enough memory"):
        storage.load_tensors(tmp_path / "a.pt", "blob", 1, "")


def test_one_changed_byte_in_a_tensor_is_noticed(tmp_path):
    storage.save_tensors(tmp_path / "a.pt", "thing", 1, {"x": torch.full([999], 7, dtype=torch.uint8)})
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes().replace(b"\7" * 999, b"\7" * 998 + b"\0"))
    with pytest.raises(InputError, match="damaged"):
        storage.load_tensors(tmp_path / "a.pt", "thing", 1, "")
