"""Global memory with bounds, and shared memory that knows what is ordered before what.

Races are found by vector clocks, not by luck of the schedule. Each warp is two *agents*: its
threads, and its asynchronous copies. A `Clock` says how much of each agent's past is known to be
over. Barriers pass clocks on, and an access is a race if the last conflicting one is not in its
clock. The lanes of one warp are taken to be ordered among themselves.
"""

import functools

import numpy as np

from tests.executor.program import Fault

SHARED_BASE = 1024  # CUDA keeps the first KiB.
IN_FLIGHT = np.iinfo(np.int32).max
_BUFFER_BITS = 40


class Global:
    def __init__(self, buffers):
        self.buffers = [x.reshape(-1).view(np.uint8) for x in buffers]

    @staticmethod
    def pointer(number):
        return (number + 1) << _BUFFER_BITS

    def locate(self, addresses, size):
        """The buffer as rows of `size` bytes, and each address's row."""
        number = (int(addresses[0]) >> _BUFFER_BITS) - 1
        if not 0 <= number < len(self.buffers):
            raise Fault(f"global address {addresses[0]:#x} is in no buffer")
        data = self.buffers[number]
        at = _row_numbers(addresses - self.pointer(number), size, len(data), f"buffer {number}")
        return _rows(data, size), at


class Clock:
    """`seen` orders ordinary accesses. `fenced` is the part that wgmma's proxy may see too."""

    def __init__(self, warps):
        self._both = np.zeros((2, 2 * warps + 1), np.int32)
        self.seen, self.fenced = self._both

    def join(self, other):
        np.maximum(self._both, other._both, out=self._both)


class Shared:
    """Bytes, and for each word of four its last write and each warp's last read and atomic."""

    def __init__(self, size, warps):
        words = -(-size // 16) * 4
        self.data, self.warps = np.full(4 * words, 0xFF, np.uint8), warps
        self._nobody = 2 * warps
        self._writer = np.full(words, self._nobody, np.intp)
        self._written = np.ones(words, np.int32)
        self._read, self._added = np.zeros((2, words, warps), np.int32)
        self._has_atomics = False

    def locate(self, addresses, size):
        """As `Global.locate`, and also the words that are touched."""
        at, words = _shared_places(addresses.tobytes(), size, len(self.data))
        return _rows(self.data, size), at, words

    def read(self, warp, words, time=None):
        self._check_written(warp, words, "reads")
        if self._has_atomics:
            self._check_past(self._added, warp, words, "reads", "adding to")
        self._read[:, warp.number][words] = warp.time if time is None else time

    def start_wgmma(self, warp, words):
        self.read(warp, words, IN_FLIGHT)
        if np.count_nonzero(self._written[words] > warp.clock.fenced[self._writer[words]]):
            raise Fault("wgmma reads shared memory with no proxy fence since it was written")

    def end_wgmma(self, warp, words, still_read):
        reads = self._read[:, warp.number]
        reads[words] = warp.time
        for others in still_read:
            reads[others] = IN_FLIGHT

    def add(self, warp, words):
        self._has_atomics = True
        self._check_written(warp, words, "adds to")
        self._check_past(self._read, warp, words, "adds to", "reading")
        self._added[words, warp.number] = warp.time

    def write(self, warp, words, agent, time):
        self._check_written(warp, words[self._writer[words] != self._nobody], "overwrites")
        self._check_past(self._read, warp, words, "overwrites", "reading")
        if self._has_atomics:
            self._check_past(self._added, warp, words, "overwrites", "adding to")
        self._writer[words], self._written[words] = agent, time

    def _check_written(self, warp, words, verb):
        writers = self._writer[words]
        if np.count_nonzero(is_early := self._written[words] > warp.clock.seen[writers]):
            agent = writers[is_early][0]
            if agent == self._nobody:
                raise Fault(f"race: {verb} shared memory that nothing has written")
            who = f"warp {agent}" if agent < self.warps else f"a copy of warp {agent - self.warps}"
            raise Fault(f"race: {verb} shared memory that {who} may still be writing")

    def _check_past(self, times, warp, words, verb, doing):
        if np.count_nonzero(is_early := times.take(words, 0) > warp.clock.seen[: self.warps]):
            other = is_early.any(0).argmax()
            raise Fault(f"race: {verb} shared memory that warp {other} may still be {doing}")


@functools.lru_cache(50_000)  # Each pass of a loop, and each thread block, repeats its addresses.
def _shared_places(addresses, size, length):
    """From the bytes of the lanes' addresses to their rows, and the words that those hold."""
    offsets = np.frombuffer(addresses, np.int64) - SHARED_BASE
    at = _row_numbers(offsets, size, length, "shared memory")
    return at, (at[:, None] * size // 4 + np.arange(-(-size // 4))).ravel()


def _row_numbers(offsets, size, length, name):
    listed = offsets.tolist()  # For 32 numbers, Python is quicker than NumPy.
    if min(listed) < 0 or max(listed) + size > length:
        raise Fault(f"bytes {min(listed)} to {max(listed) + size} are outside {name}")
    if np.count_nonzero(offsets % size):
        raise Fault(f"an access of {size} bytes to {name} is misaligned")
    return offsets // size


def _rows(data, size):
    return data[: len(data) // size * size].reshape(-1, size)
