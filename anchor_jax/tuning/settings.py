"""What decides a run's weights, apart from its model and its data."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Named as the flags of `anchor-jax tune`."""

    full: bool = False
    rank: int = 8
    steps: int = 300
    batch_size: int = 8
    lr: float = 1e-2
    eps: float = 2e-3
    clip: float = 5.0
    queries: int = 1
    perturbation_bits: int | None = 4
    free_stripes: bool = False
    seed: int = 0

    def learning_rate(self, step: int) -> float:
        """Falls in a line to zero, which averages out the noise of the last steps."""
        return self.lr * (1 - step / self.steps)


LORA = Settings()
FULL = Settings(full=True, lr=1e-6, eps=1e-3)
