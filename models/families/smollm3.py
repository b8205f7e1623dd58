"""SmolLM3: Llama in which every fourth layer has no rotation."""

from anchor_jax.models.families import llama
from anchor_jax.models.families.family import Config, Family, LayerSpec, slides


def layer(config: Config, number: int) -> LayerSpec:
    assert config.no_rope_layer_interval
    # Despite its name, the list has a 1 where a layer rotates.
    listed = config.no_rope_layers
    rotates = listed[number] if listed else (number + 1) % config.no_rope_layer_interval != 0
    is_sliding = slides(config, number, config.use_sliding_window and not rotates)
    return LayerSpec(
        llama.biased(config),
        sliding_window=config.sliding_window if is_sliding else None,
        rope="usual" if rotates else "none",
    )


_OWN = {"no_rope_layers": None, "no_rope_layer_interval": 4}
_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "rope_theta": 2e6,
}
FAMILY = Family("SmolLM3ForCausalLM", _DEFAULTS | _OWN, layer, llama.weights, entries=tuple(_OWN))
