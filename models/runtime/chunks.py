"""How a prefill cuts its tokens into passes."""

from typing import NamedTuple

import numpy as np

from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Integers
from anchor_jax.models.runtime.prompts import is_traced, numpy_for


class Chunk(NamedTuple):
    """The tokens of one pass: of each sequence, `ids[first : first + count]`."""

    firsts: Integers  # [B]
    counts: Integers  # [B]. It is 0 for a sequence that has ended.
    rows: int  # Of the pass, with its padding.

    def of(self, ids: Integers) -> Integers:
        """[B, rows], from the whole call's [B, T]. The padding repeats other tokens."""
        xp = numpy_for(ids, self.firsts)
        columns = xp.minimum(self.firsts[:, None] + xp.arange(self.rows), ids.shape[1] - 1)
        return xp.take_along_axis(ids, columns, axis=1)


def whole(counts: Integers, rows: int) -> list[Chunk]:
    """One pass."""
    return [Chunk(np.zeros(len(counts), np.int32), counts, rows)]


def cut(before: Integers, counts: Integers, width: int, size: int, rows: int) -> list[Chunk]:
    """Cuts each sequence at the positions that are multiples of `size`.

    So the cuts do not depend on how a text was divided among calls. With 300 tokens `before` and
    600 new ones, chunks of 256 have the firsts 0, 212 and 468, and the counts 212, 256 and 132.

    Args:
        before: [B], the tokens that the cache already holds.
        counts: [B], the new ones, which are at most `width`.
        rows: Of each pass.
    """
    xp = numpy_for(before, counts)
    behind = before % size  # [B], how far into a chunk each sequence starts.
    most_behind = size - 1 if is_traced(behind) else int(behind.max())
    chunks = []
    for number in range(ceil_div(width + most_behind, size)):
        # From the chunk's edges to indices among the new tokens.
        firsts = xp.maximum(number * size - behind, 0)
        stops = xp.minimum((number + 1) * size - behind, counts)
        chunks.append(Chunk(firsts, xp.maximum(stops - firsts, 0), rows))
    return chunks
