"""A decoder's weights and its setting of attention: all that a pass needs."""

import copy
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from anchor_jax import backends
from anchor_jax.backends import Implementation
from anchor_jax.models import calibration
from anchor_jax.models.calibration import Calibration, Setting, config_of
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder import products
from anchor_jax.models.decoder.layers import Layers
from anchor_jax.models.decoder.parts import RMSNorm
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.models.weights.quantized import Quantized
from anchor_jax.selection.config import AnchorConfig, limit_of, with_defaults


class Decoder(nnx.Module):
    """What `forward` runs. `Llama` adds loading, saving and prefill."""

    def __init__(
        self,
        config: LlamaConfig,
        weights: Weights,
        attention: Setting | None,
        implementation: Implementation,
        mesh: Mesh | None,
    ) -> None:
        if missing := config.weights.keys() - weights.keys():
            raise ValueError(f"weights lacks {sorted(missing)}")
        calibration.check_shape(attention, config)
        self.config = nnx.static(config)
        self.mesh = nnx.static(mesh)
        self._calibration = nnx.static(attention if isinstance(attention, Calibration) else None)
        self._may_round = False  # See `product_dtype`.
        self._is_rounding = False  # See `_rounding`.

        selection = None if attention is None else config_of(attention)
        head = weights.get("lm_head.weight")  # None if it is tied to the embedding.
        self.embed_tokens = nnx.Param(weights["embed_tokens.weight"])  # [V, hidden]
        self.layers = Layers(config, weights, selection, implementation, mesh)
        self.layers.self_attn._restarts_segments = True
        self.norm = RMSNorm(weights, "norm", config)
        self.lm_head = nnx.data(None if head is None else nnx.Param(head))  # [V, hidden]

    @property
    def dtype(self) -> np.dtype:
        """Of the activations and the cache. It is the embedding's, so it follows a cast."""
        return jnp.dtype(self.embed_tokens.get_value().dtype)

    @property
    def _head(self) -> jax.Array:
        """[V, hidden]"""
        return (self.embed_tokens if self.lm_head is None else self.lm_head)[...]

    @property
    def _logits_gain(self) -> float:
        return 1 / (self.config.logits_scaling or 1)

    @property
    def product_dtype(self) -> np.dtype:
        """What a prefill rounds the operands of its layers' matmuls to.

        It is bfloat16 for a model that was loaded with no dtype on a CPU that multiplies it
        natively, for as long as its matrices hold bfloat16 numbers. Its sums, its residual stream
        and its cache stay in float32. Otherwise it is `dtype`.
        """
        may_round = self._may_round and self.dtype == jnp.float32
        if may_round and products.fit_bfloat16(self.layers):
            return jnp.dtype(jnp.bfloat16)
        return self.dtype

    def _rounding(self) -> Self:
        """Inside a `PrefillJit`: the model whose passes multiply in bfloat16."""
        other = copy.copy(self)
        other._is_rounding = True
        return other

    @property
    def bits(self) -> int | None:
        """The width of the layers' matrices, if they are quantized."""
        weight = self.layers.mlp.up_proj.weight
        return weight.bits if isinstance(weight, Quantized) else None

    @property
    def attention(self) -> Setting | None:
        """How a prefill selects stripes: a config, a `Calibration`, or None. It may be set."""
        return self._calibration or self.layers.self_attn.config

    @attention.setter
    def attention(self, attention: Setting | None) -> None:
        self._set_attention(attention, self.implementation)

    @property
    def implementation(self) -> Implementation:
        """The backend, as in `anchor_attention`. It may be set."""
        return self.layers.self_attn.implementation

    @implementation.setter
    def implementation(self, implementation: Implementation) -> None:
        self._set_attention(self.attention, implementation)

    def _set_attention(self, setting: Setting | None, implementation: Implementation) -> None:
        check_attention(setting, implementation, self.dtype, self.config)
        self._calibration = nnx.static(setting if isinstance(setting, Calibration) else None)
        config = None if setting is None else config_of(setting)
        self.layers = copy.copy(self.layers)  # Another model may share them.
        self.layers.self_attn = module = copy.copy(self.layers.self_attn)
        module.config = nnx.static(config)
        module.implementation = nnx.static(implementation)

    def with_attention(self, attention: Setting | None) -> Self:
        """The same weights, not copied, under another setting. None is dense attention."""
        # New modules around the same variables. Flax lets a `jit` change only those that it made.
        other = jax.tree.map(lambda x: x, self, is_leaf=lambda x: isinstance(x, nnx.Variable))
        other.attention = attention
        return other


def has_budgets(setting: Setting | None) -> bool:
    """Whether its limits are budgets, and not thetas."""
    return setting is not None and with_defaults(config_of(setting)).budget is not None


def has_dense_end(setting: Setting | None) -> bool:
    """Whether a prompt's last 128 rows, which matter most, keep every key."""
    return has_budgets(setting)


def limits_of(model: Decoder, limit: ArrayLike | None = None) -> jax.Array:
    """[L, 1, N]: the model's theta or budgets; or `limit`, a scalar or [L, N]."""
    if limit is None:
        setting = model.attention
        assert setting is not None
        limit = np.array(setting.budgets) if isinstance(setting, Calibration) else limit_of(setting)
    shape = (model.config.num_hidden_layers, model.config.num_attention_heads)
    return jnp.full(shape, limit, jnp.float32)[:, None]


def check_attention(
    attention: Setting | None, implementation: Implementation, dtype: np.dtype, config: LlamaConfig
) -> None:
    if not (attention is None or isinstance(attention, AnchorConfig | Calibration)):
        raise TypeError(
            "attention must be an AnchorConfig or None, or a Calibration.load(path), "
            f"got {attention!r}"
        )
    calibration.check_shape(attention, config)
    backends.check(implementation, dtype, config.head_dim)
