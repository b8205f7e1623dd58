"""Qwen3 MoE: Qwen3, in which each token goes through a few of many small MLPs."""

from anchor_jax.models.families import llama
from anchor_jax.models.families.family import (
    Bundle,
    Config,
    Family,
    Index,
    LayerSpec,
    Table,
    Tensor,
)


def layer(config: Config, _: int) -> LayerSpec:
    if config.mlp_only_layers or config.decoder_sparse_step != 1 or config.mlp_bias:
        raise ValueError(
            "every layer must have experts, with no bias: mlp_only_layers, mlp_bias and a "
            "decoder_sparse_step other than 1 are not supported"
        )
    assert config.num_experts_per_tok and config.num_experts
    if config.num_experts_per_tok > config.num_experts:
        raise ValueError(
            f"num_experts_per_tok must be at most num_experts, {config.num_experts}, "
            f"got {config.num_experts_per_tok}"
        )
    sliding_window = config.sliding_window if config.use_sliding_window else None
    return LayerSpec(
        llama.biased(config), qk_norm=True, has_experts=True, sliding_window=sliding_window
    )


def weights(config: Config) -> Table:
    assert config.moe_intermediate_size and config.num_experts
    hidden = config.hidden_size
    wide = config.moe_intermediate_size
    count = config.num_experts
    expert = "model.layers.{}.mlp.experts.{}."
    return llama.weights(config) | {
        "router.weight": Tensor("model.layers.{}.mlp.gate.weight", (count, hidden)),
        "gate_proj.weight": Tensor(expert + "gate_proj.weight", (wide, hidden), "outputs", count),
        "up_proj.weight": Tensor(expert + "up_proj.weight", (wide, hidden), "outputs", count),
        "down_proj.weight": Tensor(expert + "down_proj.weight", (hidden, wide), "inputs", count),
    }


def bundles(config: Config) -> dict[str, Bundle]:
    """transformers 5 stacks a layer's experts, and some trainers save them so."""
    assert config.moe_intermediate_size and config.num_experts
    hidden = config.hidden_size
    wide = config.moe_intermediate_size
    count = config.num_experts
    found = {}
    for number in range(config.num_hidden_layers):
        module = f"model.layers.{number}.mlp.experts"
        gate_up: dict[str, Index] = {}
        down: dict[str, Index] = {}
        for expert in range(count):
            gate_up[f"{module}.{expert}.gate_proj.weight"] = (expert, slice(0, wide))
            gate_up[f"{module}.{expert}.up_proj.weight"] = (expert, slice(wide, 2 * wide))
            down[f"{module}.{expert}.down_proj.weight"] = (expert,)
        found[f"{module}.gate_up_proj"] = Bundle((count, 2 * wide, hidden), gate_up)
        found[f"{module}.down_proj"] = Bundle((count, hidden, wide), down)
    return found


_OWN = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 4}
FAMILY = Family(
    "Qwen3MoeForCausalLM", _DEFAULTS | _OWN, layer, weights, entries=tuple(_OWN), bundles=bundles
)
