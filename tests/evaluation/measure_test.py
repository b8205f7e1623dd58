"""`measure`, `calibrate` and `plan.attend` on random decoders that are none of ours."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

from anchor_jax import AnchorConfig, anchor_attention, select_stripes
from anchor_jax.evaluation import calibrate, calibration, function_subject, measure
from anchor_jax.evaluation.function_subject import FunctionSubject
from anchor_jax.models import Calibration, Llama
from anchor_jax.models.calibration import Shape, made_for
from tests import support

LAYERS, HEADS, SIZE, VOCABULARY = 2, 4, 8, 256
FINE = AnchorConfig(step=1)
TOKENS = support.random_tokens(1, 1024)
SHORT = TOKENS[:, :16]
_random = np.random.default_rng(0)
EMBEDDING = jnp.asarray(_random.standard_normal((VOCABULARY, HEADS * SIZE), np.float32))
WEIGHTS = jnp.asarray(
    _random.standard_normal((LAYERS, 3, HEADS * SIZE, HEADS, SIZE), np.float32)
    * np.float32([1, 0.2, 0.1])[:, None, None, None]  # Sharp enough to be sparse.
)
PLAN = made_for(Shape(LAYERS, HEADS), np.geomspace(4, 0.01, 8).reshape(2, 4), FINE, 1024)


def decoder_layer(attend, x, weights, number):
    query, key, value = jnp.einsum("btm,pmnd->pbtnd", x, weights)
    return x + attend(query, key, value, layer=number).reshape(x.shape)


def scanned(tokens, attend, weights=WEIGHTS):
    @jax.checkpoint
    def body(x, layer):
        return decoder_layer(attend, x, *layer), None

    x = jnp.einsum("btv,vm->btm", jax.nn.one_hot(tokens, VOCABULARY), EMBEDDING)
    x, _ = jax.lax.scan(body, x, (weights, jnp.arange(LAYERS)))
    return x @ EMBEDDING.T / 8


def looped(tokens, attend, numbers=(0, 1)):
    x = EMBEDDING[tokens]
    for weights, number in zip(WEIGHTS, numbers, strict=True):
        x = decoder_layer(attend, x, weights, number)
    return x @ EMBEDDING.T / 8


class NnxDecoder(nnx.Module):
    def __init__(self):
        self.weights = nnx.Param(WEIGHTS)

    def __call__(self, tokens, attend):
        @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
        def layers(x, part, number):
            return decoder_layer(attend, x, part.weights[...], number)

        return layers(EMBEDDING[tokens], self, jnp.arange(LAYERS)) @ EMBEDDING.T / 8


NNX = NnxDecoder()
jitted = jax.jit(scanned, static_argnames="attend")


def with_narrow_values(**arguments):
    """A decoder with two KV heads, whose values have half the size."""

    def attention(attend, query, key, value, layer):
        narrow = value[:, :, :2, : SIZE // 2]
        return jnp.tile(attend(query, key[:, :, :2], narrow, layer=layer, **arguments), 2)

    return lambda tokens, attend: scanned(tokens, functools.partial(attention, attend))


def plain_attention(query, key, value, layer):
    return jax.nn.dot_product_attention(query, key, value, is_causal=True)


def kl_by_row(dense, sparse):
    dense, sparse = (
        x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in map(np.float64, (dense, sparse))
    )
    return (np.exp(dense) * (dense - sparse)).sum(-1)


def by_hand(logits, tokens, plan):
    """The logits under the plan, and the densities [L, N] that `select_stripes` gives."""
    densities = {}

    def note(layer, density):
        densities[int(layer)] = np.array(density).mean(0)

    def attend(query, key, value, layer, **arguments):
        budgets = jnp.array(plan.budgets)[layer]
        stripes = select_stripes(query, key, config=plan.config, head_budgets=budgets, **arguments)
        jax.debug.callback(note, layer, stripes.density)
        return plan.attend(query, key, value, layer=layer, **arguments)

    out = np.asarray(jax.jit(logits, static_argnums=1)(tokens, attend))
    jax.effects_barrier()
    return out, np.array([densities[layer] for layer in range(LAYERS)])


class ScannedDecoderTest(absltest.TestCase):
    @pytest.mark.slow
    def test_it_is_calibrated_measured_and_run(self):
        with support.compiles() as compiled:
            plan = calibrate(jitted, TOKENS, density=0.8, attention=FINE)
        self.assertEqual(compiled.count("jit(_run)"), 2)  # The curves, and all the checks.
        report = measure(jitted, TOKENS, plan)
        sparse, densities = by_hand(scanned, TOKENS, plan)
        self.assertAlmostEqual(densities.mean(), 0.8, delta=0.02)
        np.testing.assert_allclose(report.densities, densities, atol=1e-4)
        self.assertAlmostEqual(report.density, densities.mean(), delta=1e-4)

        dense = np.asarray(jitted(TOKENS, plain_attention))
        self.assertAlmostEqual(report.kl / kl_by_row(dense, sparse)[:, 256:].mean(), 1, delta=0.01)
        top1 = (dense.argmax(-1) == sparse.argmax(-1))[:, 256:].mean()
        self.assertAlmostEqual(report.top1, top1, delta=0.002)

        self.assertRegex(str(report), rf"(?s)^<Calibration .*\ndensity +{report.density:.3f}\nKL")
        pictures = report.plot(support.scratch(self) / "new")
        self.assertEqual([path.read_bytes()[1:4] for path in pictures], [b"PNG"] * 3)

    @pytest.mark.slow
    def test_keeping_every_key_costs_nothing(self):
        report = measure(jitted, TOKENS[0], AnchorConfig(rule="mean", theta=np.inf))
        self.assertLess(report.kl, 1e-6)
        self.assertEqual((report.density, report.densities.shape), (1, (LAYERS, HEADS)))

    @pytest.mark.slow
    def test_packed_and_padded_sequences(self):
        tokens, lengths = support.random_tokens(2, 1024), np.array([1024, 800])
        segments = np.arange(1024) >= np.array([[100], [0]])  # They bind it to its length.
        logits = with_narrow_values(segment_ids=segments, query_seq_lengths=lengths)
        plan = calibrate(logits, tokens, density=0.85, attention=FINE)
        report = measure(logits, tokens, plan)
        self.assertAlmostEqual(report.density, 0.85, delta=0.02)

        def masked(query, key, value, **_):
            is_seen = (segments[:, :, None] == segments[:, None])[:, None]
            wide = jnp.tile(value, 2)
            out = jax.nn.dot_product_attention(query, key, wide, mask=is_seen, is_causal=True)
            return out[..., : SIZE // 2]

        kl = kl_by_row(logits(tokens, masked), logits(tokens, plan.attend))
        counted = np.concatenate([kl[0, 256:], kl[1, 256:800]])
        self.assertAlmostEqual(report.kl / counted.mean(), 1, delta=0.01)
        self.assertAlmostEqual(report.kl_by_block[7] / kl[0, 896:].mean(), 1, delta=0.01)

    @pytest.mark.slow
    def test_the_ops_other_arguments(self):
        scoring = {"scale": 0.4, "logits_soft_cap": 3.0, "sink_logits": np.arange(HEADS)}

        def logits(tokens, attend):
            def sliding_first(*arrays, layer, **arguments):
                window = jnp.array([3, 1024])[layer]
                return attend(*arrays, layer=layer, local_window_size=window, **arguments)

            return with_narrow_values(**scoring)(tokens, sliding_first)

        def dense(*arrays, layer, **arguments):
            return anchor_attention(*arrays, config=None, **arguments)

        subject = FunctionSubject(logits, None)
        layout = subject.layout(TOKENS)
        self.assertEqual((layout.global_layers, layout.value_size), ([1], SIZE // 2))
        self.assertEqual(layout.mean_density(np.array([[1.0], [0.5]])), 0.5)
        np.testing.assert_allclose(subject.dense(SHORT), logits(SHORT, dense), atol=1e-4)


@dataclasses.dataclass(frozen=True)
class Scaled:
    """An instrument that needs no attention to compile."""

    def __call__(self, call, factors):
        out = call.value * factors[:, None, :, None]
        return out, out.sum((1, 3))


def scaled_by(factors):
    return lambda query, key, value, layer: value * factors[layer][:, None, :, None]


class WrappingTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("a_loop", looped),
        ("a_static_argument", jitted),
        ("an_ordinary_argument", jax.jit(scanned)),
        ("a_closure", lambda tokens, attend: jax.jit(lambda x: scanned(x, attend))(tokens)),
        ("an_nnx_module", NNX),
        ("an_nnx_module_in_a_global", lambda tokens, attend: NNX(tokens, attend)),
        ("an_nnx_method", NNX.__call__),
    )
    def test_each_pass_gets_its_own_inputs_and_records(self, logits):
        subject = FunctionSubject(logits, None)
        self.assertEqual(subject.layout(SHORT).layers_and_heads, (LAYERS, HEADS))
        for seed in range(2):
            factors = np.random.default_rng(seed).random((LAYERS, 1, HEADS), np.float32)
            got, records = subject.run(SHORT, Scaled(), factors)
            np.testing.assert_allclose(got, looped(SHORT, scaled_by(factors)), atol=1e-4)
            first = np.einsum("btm,mnd->bn", EMBEDDING[SHORT], WEIGHTS[0, 2]) * factors[0]
            np.testing.assert_allclose(records[0], first, atol=1e-4)
        self.assertIs(NNX.weights.get_value(), WEIGHTS)

    def test_an_nnx_model_is_left_as_it_was(self):
        model = NnxDecoder()
        before = dict(vars(model))
        held = {"model": model}
        run = nnx.jit(NnxDecoder.__call__)

        def helper(tokens, attend):
            return run(model, tokens, attend)

        def sowing(tokens, attend):
            out = looped(tokens, functools.partial(attend, return_residual=False))
            model.logits = nnx.Intermediate(out)
            return out

        for logits in (helper, lambda *x: helper(*x), functools.partial(run, model), sowing):
            layout = FunctionSubject(logits, None).layout(SHORT)
            self.assertEqual(layout.layers_and_heads, (LAYERS, HEADS))
        with self.assertRaisesRegex(Exception, "different trace level") as raised:
            measure(lambda *x: run(held["model"], *x), SHORT)
        self.assertIn("nnx.clone", raised.exception.__notes__[0])
        self.assertIs(model, held["model"])
        self.assertEqual(vars(model).keys(), before.keys())
        self.assertIs(model.weights.get_value(), WEIGHTS)

    def test_weights_are_arguments_and_not_constants(self):
        factors = np.ones((LAYERS, 1, HEADS), np.float32)
        program = FunctionSubject(scanned, None).differentiable(SHORT, Scaled(), factors)
        text = function_subject._run.lower(program, SHORT, factors).as_text()
        self.assertLess(len(text), EMBEDDING.nbytes)

    def test_a_trace_that_outlives_its_attend_is_refused(self):
        current = []
        stale = jax.jit(lambda tokens: scanned(tokens, current[-1]))

        def logits(tokens, attend):
            current.append(attend)
            return stale(tokens)

        with self.assertRaisesRegex(ValueError, "reused an earlier trace"):
            measure(logits, SHORT)

    @pytest.mark.slow
    def test_on_a_mesh(self):
        found, _ = support.finish(support.start(on_a_mesh, JAX_NUM_CPU_DEVICES="4"))
        self.assertAlmostEqual(found["explicit"]["density"], 0.8, delta=0.02)
        for name in ("density", "kl"):
            self.assertAlmostEqual(
                found["automatic"][name] / found["explicit"][name], 1, delta=0.01
            )
        self.assertIn("inside a shard_map over ['data', 'model']", found["refusal"])


def on_a_mesh():
    """A plan is made on explicit axes, and measured on automatic ones."""

    def mesh_and_tokens(kind):
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)
        by_sequence = jax.NamedSharding(mesh, jax.P("data"))
        return mesh, jax.device_put(support.random_tokens(2, 1024), by_sequence)

    def explicit(tokens, attend):
        def by_head(*arrays, layer):
            out = attend(*jax.reshard(arrays, jax.P("data", None, "model")), layer=layer)
            return jax.reshard(out, jax.P("data"))

        return scanned(tokens, by_head)

    mesh, tokens = mesh_and_tokens(jax.sharding.AxisType.Explicit)
    with jax.set_mesh(mesh):
        made = calibration.run(explicit, tokens, 0.8, None, None, FINE)

    mesh, tokens = mesh_and_tokens(jax.sharding.AxisType.Auto)
    weights = jax.device_put(WEIGHTS, jax.NamedSharding(mesh, jax.P(None, None, None, "model")))
    report = measure(functools.partial(scanned, weights=weights), tokens, made.calibration)
    found = {"explicit": made.fitted, "automatic": {"density": report.density, "kl": report.kl}}

    specs = {"mesh": mesh, "in_specs": jax.P("data"), "out_specs": jax.P("data")}
    try:
        measure(lambda x, attend: jax.shard_map(lambda x: looped(x, attend), **specs)(x), tokens)
    except ValueError as error:
        found["refusal"] = str(error)
    return found


def passing(**arguments):
    return lambda tokens, attend: looped(tokens, functools.partial(attend, **arguments))


def always_layer_0(tokens, attend):
    return scanned(tokens, lambda *arrays, layer: attend(*arrays, layer=0))


class MistakeTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda tokens, attend: EMBEDDING[tokens], "never called attend"),
        (always_layer_0, "called attend twice for layer 0"),
        (functools.partial(looped, numbers=(0, 2)), "skipped layer 1"),
        (functools.partial(looped, numbers=(-1, 0)), "layer=-1"),
        (functools.partial(looped, numbers=(0, 1.0)), "layer must be one integer"),
        (lambda *x: looped(*x)[:, -1], r"\[1, 16, vocabulary\], got float32\[1, 256\]"),
        (lambda *x: (looped(*x), None), "one float array.*got tuple"),
        (lambda tokens, attend: looped(tokens[:, 1:], attend), "a row for each"),
        (passing(config=FINE), "takes no config"),
        (passing(window=3), "takes no window"),
        (passing(return_residual=True), "no residual"),
        ("a/model", "must be a function"),
    )
    def test_a_function(self, logits, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            measure(logits, SHORT)

    @parameterized.parameters(
        ({"tokens": "text"}, r"ids of shape \[T\] or \[B, T\]"),
        ({"tokens": [[1], [1, 2]]}, "several lengths"),
        ({"tokens": [1.0]}, "integers, got float64"),
        ({"attention": None}, "an AnchorConfig or a Calibration"),
        (
            {"attention": Calibration.load(support.DATA / "calibration_v1.json")},
            "heads is 8, not 4",
        ),
    )
    def test_an_argument(self, arguments, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            measure(looped, **{"tokens": SHORT} | arguments)

    @parameterized.parameters(
        (scanned, 0.5, r"above 0\.\d+ .*the sink and the window"),
        (passing(local_window_size=9), 0.9, "nothing to calibrate"),
        (passing(q_offset=1, query_seq_lengths=[1024]), 0.9, "at least 1,024 tokens, got 1,023"),
    )
    def test_a_goal(self, logits, density, message):
        with self.assertRaisesRegex(ValueError, message):
            calibrate(logits, TOKENS, density=density, attention=FINE)


class PlanTest(absltest.TestCase):
    def test_a_layer_or_a_head_that_the_plan_lacks(self):
        x = np.ones((1, 16, HEADS, SIZE), np.float32)
        for layer in (-1, LAYERS):
            with self.assertRaisesRegex(ValueError, f"from 0 to 1.*got {layer}"):
                PLAN.attend(x, x, x, layer=layer)
        traced = jax.jit(lambda attend, layer: attend(x, x, x, layer=layer))
        is_nan = [bool(np.isnan(traced(PLAN.attend, layer)).all()) for layer in (-1, 0, 1, 2)]
        self.assertEqual(is_nan, [True, False, False, True])
        with self.assertRaisesRegex(ValueError, "the plan's 4 heads, got 2"):
            PLAN.attend(*[x[:, :, :2]] * 3, layer=0)

    def test_a_longer_prompt_gets_a_warning(self):
        with self.assertWarnsRegex(UserWarning, "longer than the 1,024 tokens"):
            jax.eval_shape(looped, np.zeros((1, 1025), np.int32), PLAN.attend)

    def test_a_saved_plan_shares_the_compiles_and_another_does_not(self):
        PLAN.save(path := support.scratch(self) / "plan.json")
        other = dataclasses.replace(PLAN, budgets=PLAN.budgets[::-1])
        self.assertLen({PLAN.attend, Calibration.load(path).attend, other.attend}, 2)
        with self.assertRaisesRegex(ValueError, "num_attention_heads is 4, not 8"):
            Llama.from_pretrained(support.tiny_folder(), attention=Calibration.load(path))


if __name__ == "__main__":
    absltest.main()
