"""Llama 2 and 3, whose table of weights most other families share."""

import math
from typing import Any

from anchor_jax.models.families.family import Family, LayerSpec, Norms, Table, Tensor


def biased(config: Any) -> frozenset[str]:
    attention = ("q_proj", "k_proj", "v_proj", "o_proj") if config.attention_bias else ()
    mlp = ("gate_proj", "up_proj", "down_proj") if config.mlp_bias else ()
    return frozenset(attention + mlp)


def layer(config: Any, _: int) -> LayerSpec:
    if (config.sliding_window or math.inf) < config.max_position_embeddings:
        raise ValueError(
            f"an active sliding_window of {config.sliding_window} is not supported for model_type "
            "'llama'. Override it to null, or model_type to 'mistral'."
        )
    return LayerSpec(biased(config))


def weights(config: Any) -> Table:
    spec, hidden, wide = config.layer, config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    words = ("model.embed_tokens",) + ("lm_head",) * (not config.tie_word_embeddings)
    modules = [
        *(Tensor(name, (config.vocab_size, hidden)) for name in words),
        Tensor("model.norm", (hidden,)),
        Tensor("model.layers.{}.input_layernorm", (hidden,)),
        Tensor("model.layers.{}.self_attn.q_proj", (queries, hidden), "outputs"),
        Tensor("model.layers.{}.self_attn.k_proj", (keys, hidden), "outputs"),
        Tensor("model.layers.{}.self_attn.v_proj", (keys, hidden), "outputs"),
        Tensor("model.layers.{}.self_attn.o_proj", (hidden, queries), "inputs"),
        Tensor("model.layers.{}.post_attention_layernorm", (hidden,)),
        Tensor("model.layers.{}.mlp.gate_proj", (wide, hidden), "outputs"),
        Tensor("model.layers.{}.mlp.up_proj", (wide, hidden), "outputs"),
        Tensor("model.layers.{}.mlp.down_proj", (hidden, wide), "inputs"),
    ]
    norms = [name for name in spec.norms if name]
    modules = [
        x
        for x in modules
        if not x.stored_as.endswith("layernorm") or x.stored_as.rpartition(".")[2] in norms
    ]
    modules += [
        Tensor("model.layers.{}." + name, (hidden,)) for name in norms if name not in Norms()
    ]
    for name, width in (("q_norm", queries), ("k_norm", keys)) if spec.qk_norm else ():
        shape = (width if spec.qk_norm_spans_heads else config.head_dim,)
        modules.append(Tensor("model.layers.{}.self_attn." + name, shape))

    table = {}
    for module in modules:
        name = module.stored_as.rpartition(".")[2]
        table[f"{name}.weight"] = Tensor(f"{module.stored_as}.weight", module.shape, module.split)
        if name in spec.biased:
            split = module.split if module.split == "outputs" else None
            table[f"{name}.bias"] = Tensor(f"{module.stored_as}.bias", module.shape[:1], split)
    return table


FAMILY = Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, layer, weights)
