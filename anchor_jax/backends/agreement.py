"""Has the processes of one run pick the same kernels: they must all compile the same program.

This uses the store of `jax.distributed`, and no collective, since a process may compile a call
that the others never make.
"""

import json
from collections.abc import Callable

import jax
from jax._src import distributed  # JAX has no public way to reach the store.


def first_answer[T](question: str, answer: Callable[[], T], timeout: float) -> T:
    """What `answer` gave in the first process to ask, after a trip through JSON.

    The others wait `timeout` seconds for it, at most.
    """
    store = distributed.global_state.client
    if store is None:
        return answer()
    key = f"anchor-jax/{question}"
    try:
        store.key_value_set(f"{key}/asked", "yes")
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
    else:
        store.key_value_set(f"{key}/answer", json.dumps(answer()))
    return json.loads(store.blocking_key_value_get(f"{key}/answer", round(timeout * 1000)))
