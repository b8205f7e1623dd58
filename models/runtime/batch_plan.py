"""Which prompts go together, and in which shapes. It reads only their lengths.

Prefill and decoding want different batches. A prefill is bound by arithmetic, so padding is wasted
work: short prompts share a *pass* of few rows, and a longer one runs alone. A decoding step reads
every weight for one token a sequence, so many sequences share it, in one *batch*.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from anchor_jax.models import parallel
from anchor_jax.models.runtime import prompts, reserve
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system import cluster, memory

BATCH_SIZES = (1, 4, 16, 64)  # Few, since each is a compile of the decoding step.
# Of the prompts that share a pass. No row this early has a candidate, so their attention is dense.
PASS_WIDTHS = (16, 32, 48, 64, 96, BLOCK, 192, 2 * BLOCK)
PASS_ROWS = 512  # Of all its prompts. Fewer would leave the matmuls waiting for their weights.
_SMALL_CAPACITY = 512  # Up to here, the cache is a small part of a step, and any lengths mix.


class Batch(NamedTuple):
    members: list[int]  # Indices into the caller's prompts, the longest first.
    size: int  # One of `BATCH_SIZES`. The slots past the members stay empty.
    capacity: int


class Pass(NamedTuple):
    slots: range  # Of the batch.
    width: int | None  # One of `PASS_WIDTHS`; or None for one prompt, which runs as it does alone.


def batches(
    model: Llama, lengths: Sequence[int], max_new_tokens: int, chunk_size: int | None
) -> Iterator[Batch]:
    """The longest prompts come first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    free_bytes = free_memory(model)
    switch = model.config.rope.switch or 0

    def crosses_switch(index: int) -> bool:
        """LongRoPE then prefills the sequence again, which a whole batch would have to join."""
        return lengths[index] <= switch < lengths[index] + max_new_tokens

    def capacity_of(index: int) -> int:
        return capacity_for(model, lengths[index] + max_new_tokens)

    done = 0
    while done < len(order):
        longest = order[done]
        capacity = capacity_of(longest)
        most = 1 if crosses_switch(longest) else most_slots(model, capacity, chunk_size, free_bytes)
        members = [longest]
        for index in order[done + 1 : done + most]:
            is_alike = capacity <= max(2 * capacity_of(index), _SMALL_CAPACITY)
            if not is_alike or crosses_switch(index):
                break
            members.append(index)
        yield Batch(members, size_for(len(members)), capacity)
        done += len(members)


def passes(model: Llama, lengths: Sequence[int], chunk_size: int | None) -> Iterator[Pass]:
    """How a batch is prefilled. `lengths` are by slot, so the longest is first."""
    widths = pass_widths(model, chunk_size)
    slot = 0
    while slot < len(lengths):
        width = next((width for width in widths if width >= lengths[slot]), None)
        count = 1 if width is None else PASS_ROWS // width
        yield Pass(range(slot, min(slot + count, len(lengths))), width)
        slot += count


def pass_widths(model: Llama, chunk_size: int | None) -> list[int]:
    if parallel.shares(model.mesh) > 1:
        return []  # See `with_sequence`: a pass's cache would need the batch's capacity.
    widest = min(chunk_size or PASS_ROWS, model.config.max_position_embeddings)
    return [width for width in PASS_WIDTHS if width <= widest]


def size_for(count: int) -> int:
    return next(size for size in BATCH_SIZES if size >= count)


def capacity_for(model: Llama, length: int) -> int:
    return min(prompts.bucket(length), model.config.max_position_embeddings)


def free_memory(model: Llama) -> int:
    """The bytes that are free on each of the model's devices. Every process gets one figure."""
    weight = model.embed_tokens.get_value()  # NumPy's, if a state was restored with no target.
    is_placed = isinstance(weight, jax.Array)
    devices = weight.sharding.addressable_devices if is_placed else jax.local_devices()[:1]
    free_bytes = min(memory.free_bytes(device) for device in devices)
    return int(cluster.from_first(str(free_bytes)))


def most_slots(model: Llama, capacity: int, chunk_size: int | None, free_bytes: int) -> int:
    """The largest batch size that fits. It is 1 if none does, since one prompt must be tried."""
    config = model.config
    devices = parallel.ways(model.mesh) * parallel.shares(model.mesh)
    head_bytes = config.head_dim * model.dtype.itemsize
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * head_bytes // devices

    # One prompt's prefill stands beside the batch: its cache, and a layer's float32 activations.
    rows = max(min(capacity, chunk_size or capacity), PASS_ROWS)
    activations = 4 * rows * (8 * config.hidden_size + 3 * config.intermediate_size)
    prefill_bytes = token_bytes * max(capacity, reserve.reserved(model), PASS_ROWS) + activations
    # Half is left for the smaller batch that follows, for XLA's temporaries and for fragmentation.
    room = (free_bytes - prefill_bytes) // 2

    # A step mostly reads a cache that is a few times the weights, so more slots gain little.
    weight_bytes = sum(weight.nbytes for weight in jax.tree.leaves(model)) // devices
    room = min(room, max(4 * weight_bytes, 2**30))

    slot_bytes = token_bytes * capacity + 8 * 4 * config.vocab_size  # With the sampling's arrays.
    return max(size for size in BATCH_SIZES if size == 1 or size * slot_bytes <= room)
