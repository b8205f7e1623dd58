"""The op with its tokens split over eight devices. All is synthetic."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

from anchor_jax import AnchorConfig, anchor_attention, select_stripes
from anchor_jax.op.sequence import Deal
from anchor_jax.testing.synthetic import striped_inputs
from tests import support

CONFIG = AnchorConfig(budget=0.9, step=1)


def errors_on_eight(kind, shape, length, is_ragged):
    """Of the stripes, the output and the gradients; and the shape of a device's output."""
    mesh = jax.make_mesh(shape, ("data", "sequence", "model"), (AxisType[kind],) * 3)
    query, key, value = striped_inputs(0, (2, length, 2, 16), 2, step=1)
    where, ids = {}, None
    if is_ragged:
        query, ids = query[:, 300:], np.tile(np.digitize(np.arange(length), (70, 1000)), (2, 1))
        where = {
            "q_offset": [300, 77],
            "query_seq_lengths": [length - 300, 600],
            "sink_logits": [1, 9],
        }

    @jax.jit
    def run(query, key, value, ids):
        options = {"config": CONFIG, "segment_ids": ids, **where}
        op = functools.partial(anchor_attention, **options)
        out, pull_back = jax.vjp(op, query, key, value)
        return (
            select_stripes(query, key, **options).weights(),
            op(query, key, value),
            *pull_back(out),
        )

    spec = jax.P("data", "sequence", "model")
    placed = jax.device_put((query, key, value), jax.NamedSharding(mesh, spec))
    got = run(*placed, jax.device_put(ids, jax.NamedSharding(mesh, jax.P(*spec[:2]))))
    pairs = zip(got, run(query, key, value, ids), strict=True)
    errors = [float(np.abs(np.float32(x) - np.float32(y)).max()) for x, y in pairs]
    return errors, got[1].addressable_shards[0].data.shape


class SequenceTest(parameterized.TestCase):
    @parameterized.parameters(
        ("Explicit", (2, 2, 2), 2500, True, [1, 1100, 1, 16]),
        ("Auto", (1, 4, 2), 1100, True, [2, 200, 1, 16]),
        ("Auto", (1, 8, 1), 2400, False, [2, 300, 2, 16]),
    )
    def test_stripes_results_and_gradients_are_those_of_one_device(self, *case):
        process = support.start(errors_on_eight, *case[:-1], JAX_NUM_CPU_DEVICES="8")
        ((stripes, *errors), shard), _ = support.finish(process)
        self.assertEqual((stripes, shard), (0, case[-1]))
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
