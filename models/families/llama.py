"""Llama 2 and 3, whose table of weights most other families share."""

import math
from collections.abc import Iterator

from anchor_jax.models.families.family import Config, Family, LayerSpec, Norms, Table, Tensor

_LAYER = "model.layers.{}."


def biased(config: Config) -> frozenset[str]:
    attention = ("q_proj", "k_proj", "v_proj", "o_proj") if config.attention_bias else ()
    mlp = ("gate_proj", "up_proj", "down_proj") if config.mlp_bias else ()
    return frozenset(attention + mlp)


def layer(config: Config, _: int) -> LayerSpec:
    if (config.sliding_window or math.inf) < config.max_position_embeddings:
        raise ValueError(
            f"an active sliding_window of {config.sliding_window} is not supported for model_type "
            "'llama'. Override it to null, or model_type to 'mistral'."
        )
    return LayerSpec(biased(config))


def weights(config: Config) -> Table:
    table = {}
    for module in _modules(config):
        name = module.stored_as.rpartition(".")[2]
        table[f"{name}.weight"] = Tensor(f"{module.stored_as}.weight", module.shape, module.split)
        if name in config.layer.biased:
            # A bias is as long as the outputs, so it is whole where a mesh splits the inputs.
            split = module.split if module.split == "outputs" else None
            table[f"{name}.bias"] = Tensor(f"{module.stored_as}.bias", module.shape[:1], split)
    return table


def _modules(config: Config) -> Iterator[Tensor]:
    """Each with the shape of its weight, in the order in which random weights are drawn."""
    spec = config.layer
    hidden = config.hidden_size
    wide = config.intermediate_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim

    yield Tensor("model.embed_tokens", (config.vocab_size, hidden))
    if not config.tie_word_embeddings:
        yield Tensor("lm_head", (config.vocab_size, hidden))
    yield Tensor("model.norm", (hidden,))

    if "input_layernorm" in spec.norms:
        yield Tensor(_LAYER + "input_layernorm", (hidden,))
    yield Tensor(_LAYER + "self_attn.q_proj", (queries, hidden), "outputs")
    yield Tensor(_LAYER + "self_attn.k_proj", (keys, hidden), "outputs")
    yield Tensor(_LAYER + "self_attn.v_proj", (keys, hidden), "outputs")
    yield Tensor(_LAYER + "self_attn.o_proj", (hidden, queries), "inputs")
    if "post_attention_layernorm" in spec.norms:
        yield Tensor(_LAYER + "post_attention_layernorm", (hidden,))
    yield Tensor(_LAYER + "mlp.gate_proj", (wide, hidden), "outputs")
    yield Tensor(_LAYER + "mlp.up_proj", (wide, hidden), "outputs")
    yield Tensor(_LAYER + "mlp.down_proj", (hidden, wide), "inputs")

    # Those that Llama itself does not have.
    for name in spec.norms:
        if name is not None and name not in Norms():
            yield Tensor(_LAYER + name, (hidden,))
    if spec.qk_norm:
        for name, width in (("q_norm", queries), ("k_norm", keys)):
            size = width if spec.qk_norm_spans_heads else config.head_dim
            yield Tensor(f"{_LAYER}self_attn.{name}", (size,))


FAMILY = Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, layer, weights)
