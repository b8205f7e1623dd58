"""Pallas GPU kernels: arrays in, arrays out. A folder an architecture, a file a kernel.

`hopper` and `ampere` export the same functions, which `backends/driver.py` calls in this order:

    score_anchors      mosaic/anchor.py     Each row's anchor, and the statistics of its block.
    lay_out            mosaic/columns.py    The tests that come of those, as a matmul's columns.
    select_keys        mosaic/select.py     Each key's code: whether it is a stripe, and its weight.
    expand_lists       mosaic/expand.py     Each group's list of the keys that it sees.
    attend_lists       */attend.py          Attention over the lists.

Decoding has `attend_in_splits` (`mosaic/decode.py`), and Hopper has two kernels for the gradients.

Shapes use one set of letters: batch B, rows T, keys S, query heads N, KV heads K, head size D,
groups G, and W for the words of a bitmask over the keys.

Indices:
    position    A token's place in its sequence. A key's position is also its row of the key array.
    id          A position or a row that a kernel gathers by.
    row         A place in the query array, which starts at the position `offset`. In an attention
                kernel, a place among the thread block's own rows.
    entry       A place in a list. Its first entries are the sink, and its last ones the window.
    tile        The keys that one matmul takes. Tile t holds the entries from `t * key_tile` on.
    strip       64 rows: what a warpgroup multiplies at once.
    slot        A buffer in shared memory. A pipeline of `stages` slots uses them in turn.

The hardware:
    thread block    One point of a kernel's grid. It runs on one SM, as one or more warpgroups.
    warpgroup       128 threads: four *warps* of 32 *lanes*. A Pallas program is one warpgroup's.
    global memory   Holds every input and output of a kernel. L2 is its cache.
    shared memory   Holds a kernel's scratch. It is the thread block's own, and matmuls read it.
    registers       Hold every `jax.Array` in a kernel, spread over the threads by a *layout*. A
                    thread has at most 255, and what does not fit *spills* to slow memory. Most of
                    what looks odd in these files is there to prevent a spill.

A tuple with a type parameter, such as `Operands[A]`, holds arrays or their types outside a kernel,
and refs to them inside it.
"""
