"""The one capacity that `warm_up` compiled a model for.

A pass compiles for its number of rows and for its cache's capacity. Caches that grow as needed
would make those pairs grow as the square of the number of buckets. So a model that is warmed up
gives every lone sequence the same capacity.
"""

import dataclasses
import weakref
from typing import NamedTuple

from anchor_jax.models.calibration import Setting
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill


class Reservation(NamedTuple):
    """The lengths that a model was warmed up for. All are 0 if it was not."""

    prompt_tokens: int = 0
    new_tokens: int = 0
    capacity: int = 0


# By the id of the embedding's array, which a conversation's copy of the model shares; and then by
# the attention, since each setting has compiles of its own.
_RESERVATIONS: dict[int, dict[Setting | None, Reservation]] = {}


def reserve(model: Llama, reservation: Reservation) -> None:
    weight = model.embed_tokens.get_value()
    if id(weight) not in _RESERVATIONS:
        weakref.finalize(weight, _RESERVATIONS.pop, id(weight))
    _RESERVATIONS.setdefault(id(weight), {})[model.attention] = reservation


def reservation_of(model: Llama) -> Reservation:
    by_setting = _RESERVATIONS.get(id(model.embed_tokens.get_value()), {})
    return by_setting.get(model.attention, Reservation())


def reserved(model: Llama) -> int:
    """The capacity, or 0."""
    return reservation_of(model).capacity


def fitted(prefill: Prefill, model: Llama, length: int) -> Prefill:
    """With the reserved capacity, if a lone sequence that grows to `length` tokens fits it."""
    fits = min(length, model.config.max_position_embeddings) <= reserved(model)
    if fits and prefill.max_length is None:
        return dataclasses.replace(prefill, max_length=reserved(model))
    return prefill
