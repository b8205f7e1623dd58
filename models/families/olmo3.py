"""OLMo 3: three sliding layers to a global one, and norms after the branches, not before."""

from anchor_jax.models.families import llama
from anchor_jax.models.families.family import Config, Family, LayerSpec, Norms, slides


def layer(config: Config, number: int) -> LayerSpec:
    is_sliding = slides(config, number, (number + 1) % 4 != 0)
    return LayerSpec(
        llama.biased(config),
        qk_norm=True,
        qk_norm_spans_heads=True,
        norms=Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
        sliding_window=config.sliding_window if is_sliding else None,
        rope="local" if is_sliding else "usual",
    )


_DEFAULTS = {
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "sliding_window": 4096,
}
FAMILY = Family(
    "Olmo3ForCausalLM",
    _DEFAULTS,
    layer,
    llama.weights,
    unread=("mlp_bias",),
    entries=("rope_local_base_freq",),
)
