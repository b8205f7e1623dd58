"""Settings for every process of the tests, also those that `support.start` makes."""

import gc

# Importing and tracing make millions of objects that live on, which the default of 700 rescans.
gc.set_threshold(100_000)

from anchor_jax.system import processes  # noqa: E402

processes.make_room_for_interpreter()
