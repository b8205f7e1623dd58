"""The one capacity that `warm_up` compiled a model for.

A pass compiles for its number of rows and for its cache's capacity. Caches that grow as needed
would make those pairs grow as the square of the number of buckets. So a model that is warmed up
gives every lone sequence the same capacity.
"""

import dataclasses
import weakref

from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill

# By the id of the embedding's array. So `with_attention` and a conversation's copy of the model,
# which share its weights, share this too.
_CAPACITIES: dict[int, int] = {}


def reserve(model: Llama, capacity: int) -> None:
    weight = model.embed_tokens.get_value()
    if id(weight) not in _CAPACITIES:
        weakref.finalize(weight, _CAPACITIES.pop, id(weight))
    _CAPACITIES[id(weight)] = capacity


def reserved(model: Llama) -> int:
    """0 if the model was not warmed up."""
    return _CAPACITIES.get(id(model.embed_tokens.get_value()), 0)


def fitted(prefill: Prefill, model: Llama, length: int) -> Prefill:
    """With the reserved capacity, if a lone sequence that grows to `length` tokens fits it."""
    fits = min(length, model.config.max_position_embeddings) <= reserved(model)
    if fits and prefill.max_length is None:
        return dataclasses.replace(prefill, max_length=reserved(model))
    return prefill
