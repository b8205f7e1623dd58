"""Runs a part of this package in a process of its own, since a kernel with a barrier bug hangs."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any


def share_gpu() -> None:
    """Call before JAX touches the GPU, or this process takes most of its memory."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def make_room_for_interpreter() -> None:
    """Call before JAX starts, in a process that will interpret a Mosaic kernel.

    The launch and each of three warpgroups may hold a thread of XLA's pool while they wait at a
    barrier. The pool has a thread for each core, so with few cores none is left to arrive there.
    """
    os.environ.setdefault("PJRT_NPROC", "5")


def run_json(
    arguments: list[str],
    timeout: float,
    env: dict[str, str] | None = None,
    explain: Callable[[subprocess.CompletedProcess[str]], Mapping[str, object]] = lambda _: {},
) -> dict[str, Any]:
    """The JSON that `python -m ARGUMENTS` prints, or `{"error": why}`.

    If it ended and printed none, `explain` may add to that.
    """
    # The child must find this copy of the package, installed or not, and nothing of the user's.
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    env = os.environ | (env or {}) | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, "-P", "-m", *arguments]
    try:
        done = subprocess.run(
            command, input="", capture_output=True, errors="replace", timeout=timeout, env=env
        )
    except subprocess.TimeoutExpired:
        return {"error": f"no result in {timeout:.0f} s"}
    except OSError as error:
        return {"error": f"could not start Python: {error}"}
    try:
        return json.loads(done.stdout[done.stdout.rfind("\n{") + 1 :])  # After any compiler dump.
    except ValueError:
        last_lines = "\n".join(done.stderr.strip().splitlines()[-6:])
        return {"error": f"exit status {done.returncode}: {last_lines}", **explain(done)}


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: caught.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, caught[0])
