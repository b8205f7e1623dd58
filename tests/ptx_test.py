"""The inline PTX, compiled for sm_90a and emulated. Its stand-ins must give the same results."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.mosaic import Options, layouts
from anchor_jax.pallas_kernels.mosaic.compat import store_uncoalesced
from tests import deviceless, ptx_emulator, support

RANDOM = np.random.default_rng(0)
ONE, TWO = 1, 2  # The batch and the head.


def load(ref, layout):
    return plgpu.load(ref, layout=layout, optimized=False)


def scalars(ref):
    return (ref[i] for i in range(ref.shape[0]))


def gather(head_dim, length):
    """Our copies write the tile, and Mosaic's own swizzle code reads it back."""
    source = np.zeros((2, length, 3, head_dim), np.float16)  # Untouched pages take no memory.
    ids = RANDOM.choice(length, 64, replace=False).astype(np.int32)
    source[ONE, ids, TWO] = RANDOM.normal(size=(64, head_dim))

    def body(moves, source, ids, where, out, tile):
        moves.gather_rows(source, *scalars(where), load(ids, layouts.ROW_IDS), tile.at[1])
        moves.wait_gathers()
        store_uncoalesced(out, plgpu.load(tile.at[1], layout=layouts.MATRIX))

    want = source[ONE, ids, TWO]
    return body, [source, ids, np.int32([ONE, TWO])], 0 * want, want, (2, 64, head_dim)


def scatter(head_dim, first):
    source = RANDOM.normal(size=(2, 64, 3, head_dim)).astype(np.float16)
    before = np.full((2, 50, 3, head_dim), 7, np.float16)
    want, rows = before.copy(), np.arange(max(first, 0), min(first + 64, 50))
    want[ONE, rows, TWO] = source[ONE, rows - first, TWO]

    def body(moves, source, where, out, tile):
        batch, head, first = scalars(where)
        moves.gather_rows(source, batch, head, layouts.iota(64, layouts.ROW_IDS), tile)
        moves.wait_gathers()
        moves.scatter_rows(tile, out, batch, head, first)

    return body, [source, np.int32([ONE, TWO, first])], before, want, (64, head_dim)


def set_bits():
    is_set = RANDOM.random((128, 32)) < np.linspace(0, 1, 128)[:, None]
    words, counts = np.packbits(is_set, axis=1, bitorder="little").view(np.int32), is_set.sum(1)
    before = np.full((2, 4096), -1, np.int32)
    want = before.copy()
    want[ONE, : counts.sum()] = np.flatnonzero(is_set)

    def body(moves, arrays, where, out, _):
        per_thread = (load(arrays.at[i], layouts.PER_THREAD) for i in range(3))
        moves.store_set_bits(out, where[0], *per_thread)

    arrays = np.int32([words[:, 0], counts.cumsum() - counts, 32 * np.arange(128)])
    return body, [arrays, np.int32([ONE])], before, want, (8, 64)


def vectors():
    slots = RANDOM.integers(-1, 20, (64, 8), dtype=np.int32)
    values = RANDOM.integers(100, size=(4, 64, 8)).astype(np.float32)
    before = np.ones((2, 20, 4), np.float32)
    want = before.copy()
    np.add.at(want[ONE], slots[slots >= 0], values[:, slots >= 0].T)

    def body(moves, slots, values, where, out, _):
        parts = [load(values.at[i], layouts.MATRIX) for i in range(4)]
        moves.add_vectors(out, where[0], load(slots, layouts.MATRIX), parts)

    return body, [slots, values, np.int32([ONE])], before, want, (8, 64)


CASES = {
    "gather_64": gather(64, 300),
    "gather_128": gather(128, 300),
    "gather_past_4_gib": gather(128, 3_000_000),
    "scatter_off_the_start": scatter(128, -37),
    "scatter_off_the_end": scatter(64, 3),
    "set_bits": set_bits(),
    "vectors": vectors(),
}


def program(name, options):
    body, *_, tile = CASES[name]

    def run(before, *inputs):
        out = jax.new_ref(before)
        scratch = (layouts.swizzled(tile, jnp.float16),)
        options.kernel(lambda *refs: body(options.moves, *refs), name, scratch_types=scratch)(
            *inputs, out
        )
        return jax.freeze(out)

    return run


def compile_all():
    with deviceless.gpus("H100") as (device,):
        for name, (_, inputs, before, *_) in CASES.items():
            deviceless.compile_on(device, program(name, Options()), before, *inputs)


def emulates_right(name, ptx):
    """Mosaic reorders a kernel's parameters, so this looks for an order that works."""
    _, inputs, before, want, _ = CASES[name]
    for order in itertools.permutations(range(len(inputs) + 1)):
        # Only small inputs are copied, in case a wrong order writes to them.
        buffers = [x.copy() if x.nbytes < 2**20 else x for x in (*inputs, before)]
        try:
            ptx_emulator.Warpgroup([buffers[i] for i in order]).run(ptx)
        except IndexError:
            continue
        if np.array_equal(buffers[-1], want):
            return True
    return False


@deviceless.needs_compiler
class PtxTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        _, log = support.finish(support.start(compile_all, MOSAIC_GPU_DUMP_PTX="1"))
        kernels = (x.partition("\tret;")[0] for x in log.split(".entry ")[1:])
        cls.ptx = {x.partition("_mosaic_gpu_kernel")[0]: x.partition("{")[2] for x in kernels}

    @parameterized.parameters(*CASES)
    def test_is_bit_exact(self, name):
        self.assertTrue(emulates_right(name, self.ptx[name]))

    def test_a_wrong_swizzle_would_be_seen(self):
        mutant = self.ptx["gather_128"].replace("xor.b32", "or.b32", 1)
        self.assertFalse(emulates_right("gather_128", mutant))


@absltest.skipIf(jax.__version_info__ < (0, 12), "needs the newer interpreter")
class StandInTest(parameterized.TestCase):
    @parameterized.parameters(*(name for name in CASES if "gib" not in name))
    def test_is_bit_exact(self, name):
        _, inputs, before, want, _ = CASES[name]
        got = jax.jit(program(name, Options(interpret=True)))(before, *inputs)
        np.testing.assert_array_equal(got, want)


if __name__ == "__main__":
    absltest.main()
