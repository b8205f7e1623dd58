"""The op with its tokens split over eight devices. All is synthetic."""

import functools

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

from anchor_jax import AnchorConfig, anchor_attention, select_stripes
from anchor_jax.op.sequence import Deal
from anchor_jax.testing.synthetic import striped_inputs
from tests import support

CONFIG = AnchorConfig(budget=0.9, step=1)
# From the kind of axes, the mesh's shape and whether the batch is ragged, to a device's output.
SHARDS = {
    ("Explicit", (2, 2, 2), True): [1, 1050, 1, 16],
    ("Auto", (1, 4, 2), True): [2, 525, 1, 16],
    ("Auto", (1, 8, 1), False): [2, 300, 2, 16],
}


@functools.partial(jax.jit, static_argnames="is_ragged")
def passes(query, key, value, ids, is_ragged):
    options = {"config": CONFIG, "segment_ids": ids}
    if is_ragged:
        lengths = [query.shape[1], 600]
        options |= {"q_offset": [300, 77], "query_seq_lengths": lengths, "sink_logits": [1, 9]}
    op = functools.partial(anchor_attention, **options)
    out, pull_back = jax.vjp(op, query, key, value)
    stripes = select_stripes(query, key, lookahead=True, **options)
    return stripes.weights(), op(query, key, value), *pull_back(out)


def errors_of(kind, shape, is_ragged):
    """Of the stripes, the output and the gradients; and the shape of a device's output."""
    mesh = jax.make_mesh(shape, ("data", "sequence", "model"), (AxisType[kind],) * 3)
    arrays = striped_inputs(0, (2, 2400, 2, 16), 2, step=1)
    ids = None
    if is_ragged:
        arrays = (arrays[0][:, 300:], *arrays[1:])
        ids = np.tile(np.digitize(np.arange(2400), (70, 1000)), (2, 1))

    placed = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("data", "sequence", "model")))
    placed_ids = jax.device_put(ids, jax.NamedSharding(mesh, jax.P("data", "sequence")))
    got = passes(*placed, placed_ids, is_ragged)
    pairs = zip(got, passes(*arrays, ids, is_ragged), strict=True)
    errors = [float(np.abs(np.float32(x) - np.float32(y)).max()) for x, y in pairs]
    return errors, got[1].addressable_shards[0].data.shape


def errors_on_eight():
    """In one process, so that the cases share what one device computes."""
    return [errors_of(*case) for case in SHARDS]


class SequenceTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_stripes_results_and_gradients_are_those_of_one_device(self):
        found, _ = support.finish(support.start(errors_on_eight, JAX_NUM_CPU_DEVICES="8"))
        for case, ((stripes, *errors), shard) in zip(SHARDS, found, strict=True):
            with self.subTest(str(case)):
                self.assertEqual((stripes, shard), (0, SHARDS[case]))
                np.testing.assert_array_less(errors, 1e-4)

    @parameterized.parameters(2, 3, 4, 5, 7, 8, 32)
    def test_the_deal_is_even_for_a_cost_that_grows(self, devices):
        for groups in (*range(4 * devices, 20 * devices), 8192):
            owners = Deal(devices, groups, 4).owner(np.arange(groups) * 512)
            for power in (0.5, 1):
                work = np.bincount(owners, (np.arange(groups) + 0.5) ** power)
                self.assertLen(work, devices)
                self.assertLess(work.max() / work.mean(), 1.15, groups)


if __name__ == "__main__":
    absltest.main()
