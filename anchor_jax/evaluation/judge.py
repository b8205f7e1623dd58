"""Settings of a `Llama` against dense attention, on one text, for `anchor-jax eval`."""

import dataclasses

import numpy as np
from jax.typing import ArrayLike

from anchor_jax.evaluation import fidelity, measurement
from anchor_jax.evaluation.divergence import Divergence
from anchor_jax.evaluation.llama_subject import LlamaSubject
from anchor_jax.evaluation.report import Report
from anchor_jax.evaluation.store import Store
from anchor_jax.models import Llama
from anchor_jax.models.calibration import warn_if_longer
from anchor_jax.selection.config import AnchorConfig, at_nats, limit_of, with_defaults
from anchor_jax.system import progress

_STEPS_PER_NAT = 4  # Of the search.
_MOST_THETA = 32
_MOST_BUDGET_NATS = 16


class Scores(Divergence):
    density: float


class Judge:
    """The dense pass is run once, and kept in the store."""

    def __init__(self, model: Llama, tokens: np.ndarray, store: Store) -> None:
        """`tokens` is [T]."""
        warn_if_longer(model.attention, len(tokens))
        self.model = model
        self.tokens = tokens
        self._subject = LlamaSubject(model)
        stored = store.array(("hidden", tokens.tolist()), self._dense_pass)
        self._dense = stored.astype(model.dtype)  # [T, hidden]

    def _dense_pass(self) -> np.ndarray:
        with progress.stage(f"Prefilling {len(self.tokens):,} tokens, dense"):
            return self._subject.dense(self.tokens[None])[0].astype(np.float32)

    def compare(self, hidden: ArrayLike) -> Divergence:
        return fidelity.compare(self.model, self.tokens, hidden, self._dense)

    def quickly(self, config: AnchorConfig | None = None) -> Scores:
        """Without the recall. Settings of the model's own kind share one compile."""
        limit = config and np.float32(limit_of(config))
        hidden, density = fidelity.whole_prefill(self.model, self.tokens, limit)[:2]
        return {"density": float(density.mean()), **self.compare(hidden)}

    def fully(self) -> Report:
        """`measure`, with the model's own setting."""
        setting = self.model.attention
        assert setting is not None
        batch = self.tokens[None]
        layout = self._subject.layout(batch)
        return measurement.report_on(self._subject, batch, layout, setting, self._dense[None])

    def sparsest(self, max_kl: float) -> tuple[AnchorConfig, Scores]:
        """Bisects the model's theta or budget. What it returns was measured, and met `max_kl`."""
        assert isinstance(self.model.attention, AnchorConfig)
        config = with_defaults(self.model.attention)
        best = None
        failed = 0
        passed = _STEPS_PER_NAT * (_MOST_THETA if config.budget is None else _MOST_BUDGET_NATS)
        while passed - failed > 1:
            middle = (failed + passed) // 2
            tried = at_nats(config, middle / _STEPS_PER_NAT)
            if tried.budget is not None:  # As it will be printed.
                tried = dataclasses.replace(tried, budget=float(f"{tried.budget:.2g}"))
            scores = self.quickly(tried)
            progress.note(
                f"{limit_of(tried):g}: density {scores['density']:.3f}, KL {scores['kl']:.2g}"
            )
            if scores["kl"] <= max_kl:
                best = (tried, scores)
                passed = middle
            else:
                failed = middle
        if best is None:
            raise ValueError(
                f"no setting reached KL {max_kl:g} in {self.model.dtype}; ask for more"
            )
        return best
