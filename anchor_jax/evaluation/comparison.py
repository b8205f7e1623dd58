"""The paper's comparison: methods at equal density, on a model's real activations."""

import dataclasses
import functools
from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax
from anchor_jax.evaluation import methods
from anchor_jax.evaluation.divergence import first_position
from anchor_jax.evaluation.judge import Judge
from anchor_jax.evaluation.store import Store
from anchor_jax.models import Llama, LlamaConfig
from anchor_jax.models.decoder.forward import forward
from anchor_jax.models.decoder.strategy import Strategy
from anchor_jax.op.dense import dense_attention
from anchor_jax.pallas_kernels.blocks import pad_to
from anchor_jax.system import progress

_LAYERS = 6  # Whose activations are saved.
_ROWS = slice(15, None, 32)  # Of each group. On average they lie in the middle of their blocks.
_CURVE = np.linspace(0.1, 0.8, 29)
_THETAS = (8, 10, 12, 14)


class Recall(TypedDict):
    """A method at one cut, on the sampled rows of the saved layers."""

    density: float
    recall: float
    worst_head: float


class AtTheta(Recall):
    theta: float


class Point(Recall):
    """The last two have the method's mask in every layer."""

    target: float  # The density that was asked for.
    model_density: float
    kl: float


class MethodResult(TypedDict):
    points: list[Point]
    curve: list[Recall]
    by_theta: NotRequired[list[AtTheta]]


class Comparison(TypedDict):
    tokens: int
    layers: list[int]  # The saved ones.
    methods: dict[str, MethodResult]
    setting: dict[str, float]  # The "density" and the "kl" of the op itself.


@dataclasses.dataclass(frozen=True)
class Activations:
    layers: list[int]
    query: np.ndarray  # [layers, N, T, D], rotated.
    key: np.ndarray  # [layers, K, T, D]

    def head(self, index: int, head: int) -> tuple[jax.Array, jax.Array]:
        """The queries and the keys [T, D] of a query head, in layer `layers[index]`."""
        kv_head = head // (self.query.shape[1] // self.key.shape[1])
        return jnp.asarray(self.query[index, head]), jnp.asarray(self.key[index, kv_head])


def check(config: LlamaConfig, length: int) -> None:
    if len(config.global_layers) < config.num_hidden_layers:
        raise ValueError(
            f"--compare does not take the sliding layers of this {config.model_type} model"
        )
    if length % methods.GROUP or not 2 * methods.GROUP <= length <= 16384:
        raise ValueError(f"--compare needs a multiple of 512 tokens, 1,024 to 16,384, got {length}")


def activations(model: Llama, tokens: np.ndarray, store: Store) -> Activations:
    """From a dense pass, in a spread of layers."""
    depth, heads = model.config.num_hidden_layers, model.config.num_attention_heads
    layers = sorted({int((i + 0.5) * depth / _LAYERS) for i in range(_LAYERS)})

    def keep(
        query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, _: None
    ) -> tuple[jax.Array, jax.Array]:
        out = dense_attention(query, key, value, mask)
        return out, jnp.concatenate([query, key], 2).swapaxes(1, 2)

    def record() -> np.ndarray:
        with progress.stage("Recording the activations"):
            run = jax.jit(functools.partial(forward, strategy=Strategy(keep)))
            records = run(model, tokens[None], np.array([len(tokens)])).records
            return np.asarray(records[np.array(layers), 0], np.float32)

    saved = store.array(("activations", layers, tokens.tolist()), record)
    return Activations(layers, saved[:, :heads], saved[:, heads:])


def run(judge: Judge, saved: Activations, densities: list[float], store: Store) -> Comparison:
    """Recall is on sampled rows of the saved layers. KL has the mask in every layer."""
    results: dict[str, MethodResult] = {}
    for name in progress.bar(methods.METHODS, "Methods"):
        sample = _Sample.of(name, saved)
        points: list[Point] = []
        for density in densities:
            cut = sample.cut_for(density)
            question = ("masked", name, float(cut), judge.tokens.tolist())
            whole, kl = store.array(question, functools.partial(_in_model, judge, name, cut))
            points.append({"target": density, **sample.at(cut), "model_density": whole, "kl": kl})
        results[name] = {"points": points, "curve": [sample.at(sample.cut_for(x)) for x in _CURVE]}
        if name in ("variance rule", "mean rule"):
            results[name]["by_theta"] = [{"theta": x, **sample.at(-x)} for x in _THETAS]
    with progress.stage("Prefilling with the model's own setting"):
        own = judge.quickly()
    return {
        "tokens": len(judge.tokens),
        "layers": saved.layers,
        "methods": results,
        "setting": {"density": own["density"], "kl": own["kl"]},
    }


@dataclasses.dataclass(frozen=True)
class _Sample:
    priorities: np.ndarray  # [heads, rows, T]
    weights: np.ndarray
    counted: np.ndarray  # [rows]: those that count towards the recall.

    @classmethod
    def of(cls, name: str, saved: Activations) -> "_Sample":
        heads = [_sampled(name, *saved.head(*at)) for at in np.ndindex(saved.query.shape[:2])]
        priorities, weights = (np.stack(x) for x in zip(*heads, strict=True))
        length = saved.query.shape[2]
        return cls(priorities, weights, np.arange(length)[_ROWS] >= first_position(length))

    @functools.cached_property
    def _ranked(self) -> np.ndarray:
        return np.sort(self.priorities[self.priorities > -np.inf])

    def cut_for(self, density: float) -> np.float32:
        """What a method always keeps can be more than `density`."""
        return self._ranked[int((1 - density) * len(self._ranked))]

    def at(self, cut: np.float32 | float) -> Recall:
        is_kept = self.priorities >= cut
        by_head = np.einsum("hrk,hrk->hr", self.weights, is_kept)[:, self.counted].mean(1)
        density = np.count_nonzero(is_kept) / len(self._ranked)
        return {
            "density": density,
            "recall": float(by_head.mean()),
            "worst_head": float(by_head.min()),
        }


@functools.partial(jax.jit, static_argnums=0)
def _sampled(name: str, query: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    priorities, weights = [], []
    for strip in methods.strips(query, key):
        ranked = strip.priorities(methods.METHODS[name])[_ROWS]
        priorities.append(
            jnp.pad(ranked, ((0, 0), (0, len(key) - strip.stop)), constant_values=-jnp.inf)
        )
        weights.append(pad_to(strip.weights[_ROWS], 1, len(key)))
    return jnp.concatenate(priorities), jnp.concatenate(weights)


def _in_model(judge: Judge, name: str, cut: np.float32) -> np.ndarray:
    hidden, density = masked_pass(judge.model, judge.tokens, name, cut)
    return np.array([float(density), judge.compare(hidden)["kl"]])


@functools.partial(jax.jit, static_argnums=2)
def masked_pass(
    model: Llama, tokens: jax.Array, name: str, cut: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The final hidden states and the density, with method `name` in every layer."""
    length = len(tokens)

    def masked(
        query: jax.Array, key: jax.Array, value: jax.Array, *_: object
    ) -> tuple[jax.Array, jax.Array]:
        def one_head(head: jax.Array) -> tuple[jax.Array, jax.Array]:
            kv = head // (query.shape[2] // key.shape[2])
            outs, pairs = [], jnp.float32(0)
            for strip in methods.strips(query[0, :, head], key[0, :, kv]):
                is_kept = strip.priorities(methods.METHODS[name]) >= cut
                scores = jnp.where(is_kept, strip.scores, -jnp.inf)
                empty = Softmax.empty(strip.query[: methods.GROUP])
                outs.append(empty.add(scores, value[0, : strip.stop, kv]).out)
                pairs += (scores > -jnp.inf).sum(dtype=jnp.float32)
            return jnp.concatenate(outs), pairs / (length * (length + 1) / 2)

        out, density = jax.lax.map(one_head, jnp.arange(query.shape[2]))
        return out.swapaxes(0, 1)[None].astype(query.dtype), density[None]

    done = forward(model, tokens[None], jnp.array([length]), strategy=Strategy(masked))
    return done.hidden[0], done.records.mean()
