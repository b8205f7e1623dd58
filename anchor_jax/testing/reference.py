"""The algorithm in float64 NumPy, written for reading. It shares no code with the backends.

Everything here takes one head of one sequence: `query` [T, D] holds its real rows, the first at
position `offset`, and `key` [S, D] and `value` [S, Dv] start at position 0. Stripes are weights:
0 for a key that is none, and otherwise how many keys it stands for.
"""

import dataclasses
import numbers
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

BLOCK = 128


@dataclasses.dataclass(frozen=True)
class Head:
    query: np.ndarray
    key: np.ndarray
    step: int
    scale: float
    offset: int = 0
    segment_ids: np.ndarray | None = None  # [S]
    sliding_window: int | None = None
    cap: float | None = None
    sink_logit: float = -np.inf
    lookahead: bool = True  # Or what each group's rows choose goes to the next group.

    def groups(self) -> list[tuple[int, np.ndarray]]:
        """Each group's start, and the positions of its real rows."""
        size = self.step * BLOCK
        positions = self.offset + np.arange(len(self.query))
        starts = positions // size * size
        return [(int(start), positions[starts == start]) for start in np.unique(starts)]

    def scores(self, positions: np.ndarray, stripes: np.ndarray | None = None) -> np.ndarray:
        """Scores of rows in one group: `-inf` outside their exact region and `stripes` [S].

        A stripe's weight is not in them.
        """
        start = positions[0] // (self.step * BLOCK) * self.step * BLOCK
        keys = np.arange(positions[-1] + 1)
        is_seen = ~np.isin(keys, self._candidates(start))
        if stripes is not None:
            is_seen |= stripes[keys] > 0
        is_seen = (
            is_seen & (keys <= positions[:, None]) & (keys >= self._firsts(positions)[:, None])
        )
        scores = self._capped(self._scaled(positions) @ self._keys(keys).T)
        return np.where(is_seen, scores, -np.inf)

    def margins(
        self, rule: str, start: int, positions: np.ndarray, by_budget: bool = False
    ) -> np.ndarray:
        """`estimate - anchor` for each block of a group and each candidate."""
        candidates = self._keys(self._candidates(start))
        margins = []
        for rows in _blocks(self._with_a_say(positions)):
            queries = self._scaled(rows)
            anchors = self._anchors(rule, rows)
            estimate = candidates @ queries.mean(0)
            is_spread = rule == "variance" and len(candidates)
            if is_spread:
                factor = 0.75 if by_budget else 0.5
                estimate += factor * (candidates - candidates.mean(0)) ** 2 @ queries.var(0)
            estimate = self._capped(estimate)
            if is_spread and by_budget:
                reach = self._capped(queries @ candidates.mean(0)) - anchors
                gap = _log_sum_exp(reach[None])[0] - np.log(len(rows)) - reach.mean()
                estimate += max(gap - 0.5, 0)
            margins.append(estimate - anchors.mean())
        return np.array(margins)

    def probed(
        self, rule: str, start: int, positions: np.ndarray, count: int, slack: float
    ) -> np.ndarray:
        """For each candidate, the largest `score - anchor` among the group's probes."""
        candidates = self._keys(self._candidates(start))
        best = np.full(len(candidates), -np.inf)
        for rows in _blocks(self._with_a_say(positions)) if len(candidates) else ():
            queries = self._scaled(rows)
            anchors = self._anchors(rule, rows)
            spread = (queries - queries.mean(0)) ** 2 @ candidates.var(0)
            risk = self._capped(queries @ candidates.mean(0)) - anchors + 3 * np.sqrt(spread)
            ranked = np.argsort(-risk, kind="stable")
            chosen = ranked[:count]
            if slack and len(rows) > count:  # Rows that nearly tie may be taken or left.
                chosen = risk >= risk[ranked[count - (slack > 0)]] - slack
            margins = self._capped(queries[chosen] @ candidates.T) - anchors[chosen, None]
            best = np.maximum(best, margins.max(0, initial=-np.inf))
        return best

    def chances(
        self, rule: str, theta: float | None, budget: float | None, probes: int, slack: float = 0.0
    ) -> np.ndarray:
        """[groups, S]: each key's chance to be a stripe, if all estimates were `slack` higher."""
        chances = np.zeros((len(self.groups()), len(self.key)))
        for own, (start, positions) in zip(chances, self.groups(), strict=True):
            if budget is None:
                assert theta is not None
                for_blocks, for_probes = theta, theta - np.log(BLOCK)
            else:
                for_blocks, for_probes = np.log(40 / budget), np.log(3.2 / budget)
            margins = self.margins(rule, start, positions, budget is not None).max(0) + for_blocks
            if probes:
                probed = self.probed(rule, start, positions, probes, slack)
                margins = np.maximum(margins, probed + for_probes)
            margins += slack
            if budget is not None and not self.lookahead:
                margins = (margins - 1) / 2
            below = np.where(margins < 0, margins, 0)
            # A budget's chances go in half nats, from 0 down to -7.
            found = below == 0 if budget is None else np.exp(np.round(2 * below).clip(-14) / 2)
            own[self._candidates(start)] = found
        return chances

    def draws(self) -> np.ndarray:
        """[groups, S], evenly spread between 0 and 1. A key is a stripe if its chance is higher."""
        draws = np.ones((len(self.groups()), len(self.key)))
        for own, (start, _) in zip(draws, self.groups(), strict=True):
            count = len(candidates := self._candidates(start))
            spread = (np.arange(count) * 2654435769 + count * 3242174889) % 2**32
            own[candidates] = (spread // 2**16 + 0.5) / 2**16
        return draws

    def chosen(
        self, rule: str, theta: float | None, budget: float | None, probes: int, slack: float = 0.0
    ) -> np.ndarray:
        """[groups, S]: the stripes that each group's rows choose."""
        chances = self.chances(rule, theta, budget, probes, slack)
        return np.divide(1, chances, out=np.zeros_like(chances), where=self.draws() < chances)

    def received(self, chosen: np.ndarray, unjudged: float = 1.0) -> np.ndarray:
        """[groups, S]: what each group gets of that. A candidate that was not judged is kept."""
        if self.lookahead:
            return chosen
        received = np.zeros_like(chosen)
        groups = self.groups()
        for number, (start, _) in enumerate(groups):
            candidates = self._candidates(start)
            received[number, candidates] = unjudged
            earlier_start, voters = groups[number - 1]
            if number > 0 and len(voters) == self.step * BLOCK:
                judged = np.intersect1d(candidates, self._candidates(earlier_start))
                received[number, judged] = chosen[number - 1, judged]
        return received

    def select(
        self, rule: str, theta: float | None, budget: float | None, probes: int, slack: float = 0.0
    ) -> np.ndarray:
        """The stripes, [groups, S]."""
        return self.received(self.chosen(rule, theta, budget, probes, slack))

    def attend(self, value: np.ndarray, stripes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The output [T, Dv] and the log-sum-exp [T], on `stripes` [groups, S]."""
        out = np.zeros((len(self.query), value.shape[1]))
        lse = np.zeros(len(self.query))
        for kept, (_, positions) in zip(stripes, self.groups(), strict=False):
            for block in _blocks(positions):
                scores = _raised(self.scores(block, kept), kept)
                rows = block - self.offset  # From positions to indices of `query`.
                values = value[: scores.shape[1]].astype(np.float64)
                lse[rows] = np.logaddexp(_log_sum_exp(scores), self.sink_logit)
                out[rows] = np.exp(scores - lse[rows, None]) @ values
        return out, lse

    def gradients(
        self, value: np.ndarray, stripes: np.ndarray, d_out: np.ndarray, d_lse: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of query, key and value, through `attend`."""
        out, lse = self.attend(value, stripes)
        d_query, d_key, d_value = (np.zeros(x.shape) for x in (self.query, self.key, value))
        for kept, (_, positions) in zip(stripes, self.groups(), strict=False):
            scores = self.scores(positions, kept)
            rows = positions - self.offset
            keys = np.arange(scores.shape[1])
            weights = np.exp(_raised(scores, kept) - lse[rows, None])
            delta = (d_out[rows] * out[rows]).sum(1) - d_lse[rows]
            slopes = weights * (d_out[rows] @ value[keys].astype(np.float64).T - delta[:, None])
            if self.cap is not None:
                slopes *= 1 - (np.maximum(scores, -self.cap) / self.cap) ** 2
            d_query[rows] = self.scale * slopes @ self._keys(keys)
            d_key[keys] += slopes.T @ self._scaled(positions)
            d_value[keys] += weights.T @ d_out[rows]
        return d_query, d_key, d_value

    def _firsts(self, positions: np.ndarray) -> np.ndarray:
        """The first key that each row may see."""
        firsts = np.zeros_like(positions)
        if (ids := self.segment_ids) is not None:
            edges = np.append(0, 1 + np.flatnonzero(ids[1:] != ids[:-1]))
            firsts = edges[np.searchsorted(edges, positions, "right") - 1]
        if self.sliding_window is not None:
            firsts = np.maximum(firsts, positions - self.sliding_window)
        return firsts

    def _with_a_say(self, positions: np.ndarray) -> np.ndarray:
        """Those of a group's rows that are in the segment of its first."""
        firsts = self._firsts(positions)
        return positions[firsts == firsts[0]]

    def _candidates(self, start: int) -> np.ndarray:
        if self.sliding_window is not None:
            return np.arange(0)
        return np.arange(self._firsts(np.array(max(start, self.offset))) + BLOCK, start - BLOCK)

    def _anchors(self, rule: str, rows: np.ndarray) -> np.ndarray:
        scores = np.column_stack([self.scores(rows), np.full(len(rows), self.sink_logit)])
        return scores.max(1) if rule == "mean" else _log_sum_exp(scores)

    def _capped(self, scores: np.ndarray) -> np.ndarray:
        return scores if self.cap is None else self.cap * np.tanh(scores / self.cap)

    def _keys(self, ids: np.ndarray) -> np.ndarray:
        return self.key[ids].astype(np.float64)

    def _scaled(self, positions: np.ndarray) -> np.ndarray:
        return self.scale * self.query[positions - self.offset].astype(np.float64)


def heads(
    query: np.ndarray,
    key: np.ndarray,
    step: int,
    scale: float | None = None,
    q_offset: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    local_window_size: ArrayLike | Sequence[ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    sink_logits: ArrayLike | None = None,
    lookahead: bool = True,
) -> Iterator[tuple[int, int, int, Head]]:
    """From the op's arguments: (sequence, query head, KV head, its real rows), for each."""
    batch_size, length, query_heads, head_dim = query.shape
    offsets = np.broadcast_to(0 if q_offset is None else q_offset, batch_size)
    keys = key.shape[1] if key_value_seq_lengths is None else np.asarray(key_value_seq_lengths)
    most_rows = length if query_seq_lengths is None else np.asarray(query_seq_lengths)
    rows = np.clip(keys - offsets, 0, most_rows)  # [B]
    for b, n in np.ndindex(batch_size, query_heads):
        kv = n // (query_heads // key.shape[2])
        head = Head(
            query=query[b, : rows[b], n],
            key=key[b, :, kv],
            step=step,
            scale=scale or head_dim**-0.5,
            offset=offsets[b],
            segment_ids=None if segment_ids is None else np.asarray(segment_ids)[b],
            sliding_window=_sliding_window(local_window_size, key.shape[1]),
            cap=logits_soft_cap,
            sink_logit=-np.inf if sink_logits is None else float(np.asarray(sink_logits)[n]),
            lookahead=lookahead,
        )
        yield b, n, kv, head


def _sliding_window(size: ArrayLike | Sequence[ArrayLike] | None, keys: int) -> int | None:
    """A size that is given as an array means that there is no window, if it covers all the keys."""
    if size is None:
        return None
    sides = size if isinstance(size, tuple | list) else [size]
    is_array = not all(isinstance(x, numbers.Integral) for x in sides)
    left = int(np.asarray(sides[0]).flat[0])
    return None if is_array and left >= keys - 1 else left


def _blocks(positions: np.ndarray) -> list[np.ndarray]:
    return [positions[positions // BLOCK == block] for block in np.unique(positions // BLOCK)]


def _log_sum_exp(scores: np.ndarray) -> np.ndarray:
    top = scores.max(1)
    return top + np.log(np.exp(scores - top[:, None]).sum(1))


def _raised(scores: np.ndarray, stripes: np.ndarray) -> np.ndarray:
    return scores + np.log(np.maximum(stripes[: scores.shape[1]], 1, dtype=np.float64))
