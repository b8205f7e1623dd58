"""The device's half of generation: a cache, and the step that takes a token and chooses the next.

A *slot* is a place on the batch axis. It holds one of the caller's sequences, or nothing.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models.labels import Labels, next_tokens
from anchor_jax.models.runtime import cache as caches
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill, prefill_step
from anchor_jax.models.runtime.sampling import Chosen, Sampling, sample
from anchor_jax.system.processes import uninterrupted


class Decoding:
    """Goes on from prefilled prompts, a token at a time.

    Its caller reads a sequence's `chosen` token, and `accept`s it unless the sequence ends there.
    `feed` then puts the accepted tokens in the cache, and chooses the ones after them.

    Args:
        prefill: What ran the prompts. Its `keep` gets each new cache.
        logits: float32 [B, V], after the prompts.
        cache: Of the prompts, with room for the answers. It is consumed.
        prompts: Their tokens, which get the repetition penalty. Any further slots are empty.
        labels: If any, each sequence's tokens go on with one of them.
    """

    def __init__(
        self,
        model: Llama,
        sampling: Sampling,
        prefill: Prefill,
        logits: jax.Array | np.ndarray,
        cache: KVCache,
        prompts: Sequence[Sequence[int] | np.ndarray],
        labels: Labels | None = None,
    ) -> None:
        self.cache = cache
        self._model = model
        self._dense = model.with_attention(None)  # So that every setting shares the step's compile.
        self._sampling = sampling
        self._prefill = prefill
        self._step = 0
        self._slots = {sequence: sequence for sequence in range(len(prompts))}
        self._labels = labels
        self._accepted: list[list[int]] = [[] for _ in prompts]  # By sequence.

        # On the host, by slot.
        self._lengths = np.array(cache.lengths)  # int32 [B]
        self._is_unfed = np.zeros(len(logits), bool)  # [B]: the cache lacks its accepted token.
        self._seen = np.zeros(logits.shape, bool)  # [B, V]: in the prompt, or accepted.
        for slot, prompt in enumerate(prompts):
            self._seen[slot, np.asarray(prompt)] = True
        first = sample(logits, sampling, self._step, self._seen, self._allowed())
        self._chosen = jax.device_get(first)

    @property
    def batch_size(self) -> int:
        return len(self._lengths)

    def chosen(self, sequence: int) -> tuple[int, float]:
        """Its next token, and that token's log-probability."""
        slot = self._slots[sequence]
        token = int(self._chosen.tokens[slot])
        if token < 0:
            raise FloatingPointError(f"the model's logits are not finite in {self._model.dtype}")
        return token, float(self._chosen.logprobs[slot])

    def accept(self, sequence: int) -> bool:
        """Makes the next `feed` take its chosen token. False if the context has no room for it."""
        slot = self._slots[sequence]
        token = int(self._chosen.tokens[slot])
        self._accepted[sequence].append(token)
        self._seen[slot, token] = True
        self._is_unfed[slot] = self._lengths[slot] < self._model.config.max_position_embeddings
        return bool(self._is_unfed[slot])

    def forget_accepted(self) -> None:
        self._is_unfed[:] = False

    def feed(self) -> None:
        """One step, if any token is waiting. Ctrl-C comes after it, so that no cache is lost."""
        if not self._is_unfed.any():
            return
        with uninterrupted():
            counts = self._is_unfed.astype(np.int32)  # [B], 1 or 0
            chosen, self.cache = self._run(self._chosen.tokens.clip(0), counts)
            self._prefill.keep(self.cache)
            self._chosen = jax.device_get(chosen)
            self._step += 1
            self._lengths += counts
            self._is_unfed[:] = False

    def keep_only(self, sequences: Sequence[int], batch_size: int) -> None:
        """Moves those that go on into a smaller batch, whose steps cost less."""
        model = self._model
        old_slots = [self._slots[sequence] for sequence in sequences]
        smaller = empty_cache(model, batch_size, self.cache.capacity)
        for slot, old_slot in enumerate(old_slots):
            smaller = caches.with_sequence(smaller, slot, self.cache, old_slot, model.mesh)

        def moved(by_old_slot: np.ndarray) -> np.ndarray:
            by_slot = np.zeros((batch_size, *by_old_slot.shape[1:]), by_old_slot.dtype)
            by_slot[: len(old_slots)] = by_old_slot[old_slots]
            return by_slot

        self.cache = smaller
        self._slots = {sequence: slot for slot, sequence in enumerate(sequences)}
        self._lengths = moved(self._lengths)
        self._is_unfed = moved(self._is_unfed)
        self._seen = moved(self._seen)
        self._chosen = jax.tree.map(moved, self._chosen)
        self._sampling = self._sampling._replace(seed=moved(np.asarray(self._sampling.seed)))

    def _allowed(self) -> np.ndarray | None:
        """bool [B, V]. A slot that is empty, or whose label is whole, may choose anything."""
        if self._labels is None:
            return None
        allowed = np.ones(self._seen.shape, bool)
        for sequence, slot in self._slots.items():
            if tokens := next_tokens(self._labels.choices, self._accepted[sequence]):
                allowed[slot] = False
                allowed[slot, tokens] = True
        return allowed

    def _run(self, tokens: np.ndarray, counts: np.ndarray) -> tuple[Chosen, KVCache]:
        step = self._step + 1
        allowed = self._allowed()
        crosses_switch = (self._lengths[self._is_unfed] == self._model.config.rope.switch).any()
        if not crosses_switch:
            return decode_step(
                self._dense, tokens, counts, self.cache, self._sampling, step, self._seen, allowed
            )
        # LongRoPE now rotates the whole sequence differently, and a prefill runs it again.
        again = dataclasses.replace(self._prefill, spare=0, progress=None)
        logits, cache = again(self._model, tokens[:, None], counts, self.cache)
        return sample(logits, self._sampling, step, self._seen, allowed), cache


@functools.partial(jax.jit, donate_argnames="cache")
def decode_step(
    model: Llama,
    tokens: jax.Array,  # int32 [B]
    counts: jax.Array,  # int32 [B]: 1 where the token is real, else 0.
    cache: KVCache,
    sampling: Sampling,
    step: int,
    seen: jax.Array | None = None,  # bool [B, V]
    allowed: jax.Array | None = None,  # bool [B, V]
) -> tuple[Chosen, KVCache]:
    """Writes the tokens into the cache, in place, and chooses the next ones."""
    logits, cache = prefill_step(model, tokens[:, None], counts, cache, "decode")  # [B, V]
    return sample(logits, sampling, step, seen, allowed), cache


def empty_cache(model: Llama, batch_size: int, capacity: int) -> KVCache:
    """Placed as a pass's results are, so that a step compiles once for both."""
    cache = caches.empty(model.config, batch_size, capacity, model.dtype, model.mesh)
    weight = model.embed_tokens.get_value()
    is_pinned = model.mesh is None and isinstance(weight, jax.Array) and weight.committed
    return jax.device_put(cache, weight.sharding) if is_pinned else cache
