"""Gradients through the op. The backends' own are in `backends/suite.py`. All is synthetic."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

from anchor_jax import AnchorConfig, anchor_attention, select_stripes
from anchor_jax.models import Llama
from anchor_jax.testing import reference
from anchor_jax.testing.synthetic import striped_inputs
from tests import support
from tests.backends import suite

SPARSE, DENSE = AnchorConfig(theta=4.0, step=1), AnchorConfig(theta=np.inf, step=1)
ARRAYS = striped_inputs(0, (2, 600, 2, 16), 1, step=1)
IDS = np.repeat([[0, 1, 0], [3, 3, 3]], [37, 523, 40], 1)
assert_close = functools.partial(chex.assert_trees_all_close, atol=1e-4, rtol=1e-4)


def loss_of(out, lse):
    return jnp.sin(out).sum() + jnp.cos(lse).sum()


def sparse_loss(*arrays):
    return loss_of(*anchor_attention(*arrays, config=SPARSE, return_residual=True))


class GradientTest(parameterized.TestCase):
    @parameterized.parameters((None, False), (None, True), (0, False), ((200, 7), True))
    @pytest.mark.slow
    def test_infinite_theta_matches_jax(self, window, is_packed):
        def loss(function, *arrays):
            out = function(*arrays, is_causal=True, local_window_size=window)
            return jnp.sin(out).sum(), out

        ours = functools.partial(
            anchor_attention, config=DENSE, segment_ids=IDS if is_packed else None
        )
        runs = np.cumsum(np.diff(IDS, prepend=0) != 0, 1) * is_packed
        theirs = functools.partial(
            jax.nn.dot_product_attention, mask=(runs[:, :, None] == runs[:, None])[:, None]
        )
        with jax.default_matmul_precision("highest"):
            slopes = jax.jit(jax.grad(loss, (1, 2, 3), has_aux=True), static_argnums=0)
            got, want = (slopes(x, *ARRAYS) for x in (ours, theirs))
        assert_close(got, want)

    @parameterized.parameters(None, 6.0)
    @pytest.mark.slow
    def test_weights_and_sink_logits_against_differences_of_the_reference(self, cap):
        config = AnchorConfig(budget=0.9, step=1)
        features = {"segment_ids": IDS, "logits_soft_cap": cap, "query_seq_lengths": [600, 555]}
        given = (*ARRAYS, jnp.array([5.0, 8.0]))
        stripes = select_stripes(
            *ARRAYS[:2], config=config, sink_logits=given[3], lookahead=True, **features
        )
        self.assertLess(stripes.density.max(), 0.95)

        def ours(query, key, value, logits):
            options = {"config": config, "sink_logits": logits, "return_residual": True}
            options["lookahead"] = True
            return loss_of(*anchor_attention(query, key, value, **options, **features))

        def exact(query, key, value, logits):
            total, kept = 0, np.asarray(stripes.weights())
            for b, n, kv, head in reference.heads(query, key, 1, sink_logits=logits, **features):
                out, lse = head.attend(value[b, :, kv], kept[b, n])
                total += np.sin(out).sum() + np.cos(lse).sum()
            return total

        random = np.random.default_rng(0)
        for i, slope in enumerate(jax.jit(jax.grad(ours, range(4)))(*given)):
            way = random.normal(size=slope.shape)
            up, down = (
                exact(
                    *(
                        np.float64(x) + size * way if j == i else np.float64(x)
                        for j, x in enumerate(given)
                    )
                )
                for size in (1e-5, -1e-5)
            )
            error = (up - down) / 2e-5 - (np.float64(slope) * way).sum()
            self.assertLess(abs(error), 1e-4 * np.linalg.norm(slope), i)

    @pytest.mark.slow
    def test_jit_vmap_scan_remat_and_given_stripes(self):
        slopes = functools.partial(jax.grad, argnums=(0, 1, 2))
        stripes = select_stripes(*ARRAYS[:2], config=SPARSE, lookahead=False)

        def on_stripes(*arrays):
            return loss_of(*anchor_attention(*arrays, stripes=stripes, return_residual=True))

        def nested(*arrays):
            """The mean of two layers that are alike, each a map over the sequences."""
            layer = jax.checkpoint(lambda x: jax.vmap(sparse_loss)(*x).sum())
            return jax.lax.map(layer, [jnp.stack([x, x]) for x in arrays]).mean()

        want = jax.jit(slopes(on_stripes))(*ARRAYS)
        assert_close(jax.jit(slopes(nested))(*ARRAYS), want)
        with jax.enable_x64():
            assert_close(jax.vmap(slopes(sparse_loss))(*ARRAYS), want)

    @parameterized.parameters(None, 9.0)
    @pytest.mark.slow
    def test_a_fault_stays_in_its_segment(self, cap):
        suite.assert_segments_keep_their_gradients("xla", jnp.float32, 16, cap)

    @pytest.mark.slow
    def test_memory_grows_with_the_length_and_not_its_square(self):
        def temporaries(length):
            x = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.float32)
            slopes = jax.grad(
                lambda *x: anchor_attention(*x, implementation="xla").sum(), (0, 1, 2)
            )
            return jax.jit(slopes).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

        self.assertLess(temporaries(131072), 17 * temporaries(8192))

    @pytest.mark.slow
    def test_nnx_grad_on_llama(self):
        tokens = support.random_tokens(1, 520)
        model = Llama.from_pretrained(support.tiny_folder(), "float32")
        slopes = nnx.grad(lambda model: jax.nn.log_softmax(model(tokens))[..., 7].mean())
        got, want = (jax.tree.leaves(slopes(model.with_attention(x))) for x in (DENSE, None))
        chex.assert_trees_all_close(got, want, atol=1e-5)
        self.assertGreater(min(np.abs(x).max() for x in got), 0)


if __name__ == "__main__":
    absltest.main()
