"""Progress on standard error, which leaves standard output to the results."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator

import tqdm

from anchor_jax.system.terminal import plain


def note(message: str) -> None:
    print(plain(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Names a long step. On a terminal, a clock runs beside the name."""
    if not sys.stderr.isatty():
        note(f"{name}...")
        yield
        return
    done = threading.Event()
    with tqdm.tqdm(desc=plain(name), bar_format="{desc}... {elapsed}") as clock:

        def tick() -> None:
            while not done.wait(1):
                clock.refresh()

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            done.set()


def bar[T](items: Iterable[T] | None, name: str, **counts: int) -> "tqdm.tqdm[T]":
    """`counts` are tqdm's `initial` and `total`. With no `items`, its `update` moves it."""
    return tqdm.tqdm(
        items, desc=plain(name), mininterval=0.5 if sys.stderr.isatty() else 20, **counts
    )


class Meter:
    """Call it with the work done and in all. Work that takes one call shows nothing."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._bar: tqdm.tqdm | None = None

    def __call__(self, done: int, total: int) -> None:
        if self._bar is None and done < total:
            self._bar = bar(None, self._name, initial=done, total=total)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        if done == total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start
