"""The one way in which a file is saved: written beside its place, and then renamed into it."""

import contextlib
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

_NEW = "new"
_LOCK = "lock"  # Held while the new file is written, which tells a live save from a killed one.


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` if the block ends well.

    A reader sees the old file or the new one, whole, and of several writers the last one wins. A
    symbolic link stays, and the file that it points to is replaced. A pipe or a device is written
    to. Until then, only this user can read what the block wrote.
    """
    is_stream = path.exists() and not path.is_file()
    try:
        with _into_stream(path) if is_stream else _over_file(path) as staged:
            yield staged
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error  # Not the staged name.


def stages_of(path: Path) -> list[Path]:
    """The folders in which `path` is being written, or was when a process was killed."""
    return list(path.parent.glob(f"{glob.escape(_prefix(path))}*partial"))


@contextlib.contextmanager
def _over_file(path: Path) -> Iterator[Path]:
    target = Path(os.path.realpath(path))
    _remove_abandoned(target)
    with (
        tempfile.TemporaryDirectory(
            ".partial", _prefix(target), target.parent, ignore_cleanup_errors=True
        ) as stage,
        filelock.FileLock(Path(stage, _LOCK)),
    ):
        staged = Path(stage, _NEW)
        staged.touch()
        usual_mode = staged.stat().st_mode  # The umask's, which safetensors ignores.
        yield staged
        with staged.open("r+b") as file:
            os.fsync(file.fileno())
        try:
            _copy_access(target, staged)
        except FileNotFoundError:
            staged.chmod(usual_mode)
        staged.replace(target)


@contextlib.contextmanager
def _into_stream(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as stage:
        staged = Path(stage, _NEW)
        yield staged
        with staged.open("rb") as source, path.open("wb") as stream:
            shutil.copyfileobj(source, stream)


def _copy_access(old: Path, new: Path) -> None:
    """The mode and any ACL; and the group and the owner, as far as this user may give them."""
    was = old.stat()
    with contextlib.suppress(OSError):
        os.chown(new, -1, was.st_gid)
        os.chown(new, was.st_uid, -1)
    shutil.copystat(old, new)
    os.utime(new)
    if new.stat().st_gid != was.st_gid:  # Another group gets only what everyone had.
        new.chmod(was.st_mode & ~stat.S_IRWXG | (was.st_mode & stat.S_IRWXO) << 3)


def _remove_abandoned(target: Path) -> None:
    """What a killed save leaves may be large, and may hold text that has since been erased."""
    for stage in stages_of(target):
        with contextlib.suppress(OSError):  # Its writer is alive, or is another user.
            if (stage / _NEW).exists():  # So its writer has had the lock.
                with filelock.FileLock(stage / _LOCK, blocking=False):
                    pass
                shutil.rmtree(stage)


def _prefix(path: Path) -> str:
    return f".{path.name[:50]}."  # A name may have only 255 bytes.
