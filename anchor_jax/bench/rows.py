"""A row of results, as `anchor-jax bench --json` prints it."""

from typing import TypedDict


class WithTheta(TypedDict):
    """The op under the theta that gives the same density as the row's budget."""

    theta: float | None
    density: float
    seconds: float
    speedup: float


class Row(TypedDict, total=False):
    """Each benchmark fills in the entries that it has."""

    # What was run.
    step: str  # Of the suite.
    model: str
    inputs: str
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    bits: int | None
    product_dtype: str
    config: dict[str, str | float | None]  # The fields of an `AnchorConfig`.
    calibration: str
    passes: str

    # Our own figures.
    density: float
    sampled_error: float
    seconds: float
    stage_seconds: dict[str, float]
    tflops: float  # Counting the attended pairs alone.
    peak_bytes: int
    temporary_bytes: int
    with_theta: WithTheta

    # Beside dense attention.
    baseline_seconds: dict[str, float]
    baseline: str  # The fastest of those.
    speedup: float
    share_of_limit: float  # The speedup over 1 / density, which is the most that it could be.
    transformers_dtype: str
    speedup_over_transformers: float

    # Of decoding: the least that a token must read, and how long that takes.
    read_bytes: int
    bytes_per_second: float
    read_seconds: float

    # Of two questions about one document: the time to each one's first token.
    first_seconds: float
    second_seconds: float
