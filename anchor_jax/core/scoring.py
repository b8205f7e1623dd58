"""How a query and a key make a score."""

import dataclasses
import math

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    """A score is `scale * q.k`, squeezed to within `cap` of 0 if there is one.

    `sink_logits`, float32 [N], are one more term in each head's softmax, with no value.
    """

    scale: float = dataclasses.field(metadata={"static": True})
    cap: float | None = dataclasses.field(default=None, metadata={"static": True})
    sink_logits: jax.Array | None = None

    @classmethod
    def usual(cls, head_dim: int) -> "Scoring":
        return cls(1 / math.sqrt(head_dim))

    @property
    def is_plain(self) -> bool:
        return self.cap is None and self.sink_logits is None

    def capped(self, scores: jax.Array) -> jax.Array:
        return scores if self.cap is None else self.cap * jnp.tanh(scores * (1 / self.cap))

    def with_sink_logits(self, out: jax.Array, lse: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From the output [..., N, D] and the log-sum-exp [..., N] over the keys alone."""
        if self.sink_logits is None:
            return out, lse
        logits = jnp.expand_dims(self.sink_logits, range(lse.ndim - 1))
        keys_mass = jax.nn.sigmoid(lse - logits)[..., None]  # What the sink logit leaves them.
        return (out.astype(jnp.float32) * keys_mass).astype(out.dtype), jnp.logaddexp(lse, logits)
