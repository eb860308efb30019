"""A save that fails at each of its file operations in turn."""

import contextlib
import errno
import functools
import itertools
import os
import shutil
import uuid

import fsspec
import pytest

from replay import checkpoint
from replay.util.folders import Folder, RemoteFolder
from tests.helpers import assert_same, content, counter, play


class Killed(BaseException):
    pass


class Saboteur:
    """Fails one operation of a folder. After a kill no later one happens, clean-ups included."""

    def __init__(self, patch, cls, fail_at, kill):
        self.count, self.fail_at, self.kill = 0, fail_at, kill
        for name in ("make", "rename", "delete", "sync"):
            patch.setattr(cls, name, self._guarded(getattr(cls, name)))
        patch.setattr(cls, "create", self._guarded_create(cls.create))

    def _step(self):
        self.count += 1
        if self.kill and self.count >= self.fail_at:
            raise Killed
        if self.count == self.fail_at:
            raise OSError(errno.ENOSPC, "No space left on device")

    def _guarded(self, operation):
        return lambda *args: self._step() or operation(*args)

    def _guarded_create(self, create):
        saboteur = self

        class HalfWriter:
            def __init__(self, file):
                self.file = file

            def write(self, data):
                self.file.write(data[: len(data) // 2])
                saboteur._step()
                self.file.write(data[len(data) // 2 :])

        @contextlib.contextmanager
        def guarded(folder, name):
            self._step()
            with create(folder, name) as file:
                yield HalfWriter(file)
                self._step()

        return guarded


def version(steps):
    return play(counter(stack_size=2, checkpoint_duration=1), range(1, steps), 7)


@functools.cache
def content_of(steps):
    return content(version(steps))


def loaded(directory, number):
    buffer = counter(stack_size=2)
    buffer.load(directory, number)
    return buffer


def check_what_is_left(directory, number):
    """Checkpoint 0 held version 9; version 20 was being saved. Returns which of them is there."""
    try:
        survivor = loaded(directory, number)
    except FileNotFoundError:
        survivor = loaded(directory, 0)
    steps = len(survivor) + 1
    assert_same(content(survivor), content_of(steps))
    assert steps in (9, 20)
    return steps


@pytest.mark.parametrize("number", [0, 1], ids=["same number", "next number"])
@pytest.mark.parametrize("kill", [False, True], ids=["full disk", "kill"])
@pytest.mark.parametrize("remote", [False, True], ids=["local", "url"])
@pytest.mark.slow
def test_a_failure_anywhere_leaves_the_old_or_the_new_checkpoint(
    number, kill, remote, tmp_path, monkeypatch
):
    outcomes = []
    for fail_at in itertools.count(1):
        directory = f"memory://{uuid.uuid4()}" if remote else str(tmp_path / str(fail_at))
        version(9).save(directory, 0)
        with monkeypatch.context() as patch:
            saboteur = Saboteur(patch, RemoteFolder if remote else Folder, fail_at, kill)
            with contextlib.suppress(Killed, OSError):
                version(20).save(directory, number)
        outcomes.append(check_what_is_left(directory, number))
        version(30).save(directory, 5)  # The next save tidies up.
        assert check_what_is_left(directory, number) == outcomes[-1]
        system = fsspec.url_to_fs(directory)[0]
        assert len(system.ls(directory)) == 20
        system.rm(directory, recursive=True)
        if saboteur.count < fail_at:
            break
    assert outcomes == sorted(outcomes)
    assert outcomes.count(9) > 30 < 3 * outcomes.count(20)


class PowerCuts:
    """Follows a real save, and knows at each point what a power cut might leave.

    A file's bytes count once it is synced. Changes to the folder since its last sync may each be
    lost or kept: this tries none, all, each one alone, and all but each one.
    """

    def __init__(self, patch, directory):
        self.directory, self.states, self.pending = directory, [], []
        self.inodes = {path.stat().st_ino: path.read_bytes() for path in directory.iterdir()}
        self.durable = self.seen = self._entries()
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, self._watched(name, getattr(os, name)))

    def _entries(self):
        files = (path for path in self.directory.iterdir() if path.suffix != ".lock")
        return {path.name: path.stat().st_ino for path in files}

    def _watched(self, name, operation):
        def call(target, *rest):
            self._note()
            operation(target, *rest)
            if name == "fsync" and os.fstat(target).st_ino == self.directory.stat().st_ino:
                self.durable, self.pending = self._entries(), []
            elif name == "fsync":
                inode = os.fstat(target).st_ino
                (path,) = (key for key, value in self._entries().items() if value == inode)
                self.inodes[inode] = (self.directory / path).read_bytes()
            self._note()

        return call

    def _note(self):
        now = self._entries()
        change = {
            name: now.get(name) for name in now | self.seen if now.get(name) != self.seen.get(name)
        }
        self.seen, self.pending = now, self.pending + [change] * bool(change)
        singles = [[change] for change in self.pending]
        others = [[c for c in self.pending if c is not change] for change in self.pending]
        for changes in ([], self.pending, *singles, *others):
            entries = self.durable | {k: v for change in changes for k, v in change.items()}
            state = {name: self.inodes.get(inode, b"") for name, inode in entries.items() if inode}
            if state not in self.states:
                self.states.append(state)


@pytest.mark.parametrize("number", [0, 1], ids=["same number", "next number"])
def test_a_power_cut_anywhere_leaves_the_old_or_the_new_checkpoint(number, tmp_path, monkeypatch):
    version(9).save(tmp_path / "live", 0)
    with monkeypatch.context() as patch:
        cuts = PowerCuts(patch, tmp_path / "live")
        version(20).save(tmp_path / "live", number)
    assert not cuts.pending  # Once `save` returns, it is on the disk.
    outcomes = set()
    for state in cuts.states:
        (after := tmp_path / "after").mkdir()
        for name, data in state.items():
            (after / name).write_bytes(data)
        outcomes.add(check_what_is_left(after, number))
        shutil.rmtree(after)
    assert outcomes == {9, 20}
    assert checkpoint.list_checkpoints(tmp_path / "live") == [number]
