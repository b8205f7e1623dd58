"""What `measure` returns."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anchor_jax.models.calibration import Setting
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system import plotting


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What a setting costs a model, against dense attention. It prints as a table.

    Averages are over the real rows from `from_position` on, except the densities, which count
    every row.

    Attributes:
        attention: The setting that was measured.
        tokens: The length of the longest sequence.
        from_position: A quarter of that, or 2,048 if that is less. Earlier rows have little to
            drop, and would flatter any setting.
        kl: KL(dense || sparse) of the next token, in nats.
        top1: The share of rows whose likeliest token is that of dense attention.
        density: The kept share of the causal pairs: the mean over the sequences, and over the
            layers with no sliding window.
        densities: [L, N], for each layer and query head. A sliding window's layer has ones.
        errors: [L, N], the norm of the error in each head's output, over that of the output.
        recalls: [L, N], the share of a row's dense attention that it kept, before any weighting.
        worst_recall: The mean recall of the worst 1% of the rows of all heads.
        kl_by_block: The KL of each 128 rows, from the first.
        perplexity: Of the tokens themselves. None if no row has a next token.
        dense_perplexity: The same, under dense attention.
    """

    attention: Setting
    tokens: int
    from_position: int
    kl: float
    top1: float
    density: float
    densities: np.ndarray
    errors: np.ndarray
    recalls: np.ndarray
    worst_recall: float
    kl_by_block: np.ndarray
    perplexity: float | None
    dense_perplexity: float | None

    def __repr__(self) -> str:
        cells = cells_of(self)
        lines = [f"{name:<26}{cell}".rstrip() for name, cell in cells.items()]
        return "\n".join([repr(self.attention), *lines])

    def plot(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Draws the density and the error by head, and the KL by position. It needs matplotlib.

        Args:
            folder: It is made if need be. Pictures of the same names are replaced.

        Returns:
            The three PNG files, which are those of `anchor-jax eval --plots`.
        """
        return draw([self], "", repr(self.attention), Path(folder).expanduser())


def worst_head(report: Report) -> tuple[int, int]:
    """The layer and the head with the least recall."""
    layer, head = np.unravel_index(report.recalls.argmin(), report.recalls.shape)
    return int(layer), int(head)


def cells_of(report: Report) -> dict[str, str]:
    """One column of a table, by the names of its rows."""
    layer, head = worst_head(report)
    perplexities = ""
    if report.perplexity and report.dense_perplexity:
        style = ".3f" if report.perplexity < 1e6 else ".3g"
        perplexities = f"{report.perplexity:{style}} ({report.dense_perplexity:{style}})"
    return {
        "tokens": f"{report.tokens:,}",
        "density": f"{report.density:.3f}",
        "KL from dense, nats": f"{report.kl:.5f}",
        "top-1 agreement": f"{report.top1:.1%}",
        "perplexity (dense)": perplexities,
        "recall, mean": f"{report.recalls.mean():.2%}",
        "recall, worst head": f"{report.recalls.min():.2%} (layer {layer}, head {head})",
        "recall, worst 1% of rows": f"{report.worst_recall:.2%}",
    }


def as_json(report: Report) -> dict[str, object]:
    """As `anchor-jax eval --json` prints it."""
    layer, head = worst_head(report)
    return {
        "density": report.density,
        "from_position": report.from_position,
        "kl": report.kl,
        "top1_agreement": report.top1,
        "perplexity": report.perplexity,
        "dense_perplexity": report.dense_perplexity,
        "recall": {
            "mean": float(report.recalls.mean()),
            "worst_head": float(report.recalls.min()),
            "worst_head_at": {"layer": layer, "head": head},
            "worst_1_percent": report.worst_recall,
        },
        "density_by_head": report.densities.round(4).tolist(),
        "error_by_head": report.errors.round(5).tolist(),
        "kl_by_block": report.kl_by_block.tolist(),
    }


def draw(reports: Sequence[Report], model: str, setting: str, folder: Path) -> list[Path]:
    """Of one model and setting, from the shortest text to the longest, whose heads are shown."""

    def title(*parts: str) -> str:
        return plotting.as_text(", ".join(filter(None, parts)))

    names = ("density-by-head", "error-by-head", "error-by-position")
    density_path, error_path, position_path = (folder / f"{name}.png" for name in names)
    plotting.check_can_save(density_path)

    longest = reports[-1]
    of_heads = title(model, f"{longest.tokens} tokens", setting)
    _by_head(longest.densities, "density", "viridis", 1, of_heads, density_path)
    _by_head(longest.errors, "relative error of the output", "Reds", None, of_heads, error_path)
    _by_position(reports, title(model, setting), position_path)
    return [density_path, error_path, position_path]


def _by_head(
    values: np.ndarray, label: str, colours: str, most: float | None, title: str, path: Path
) -> None:
    figure = plotting.figure(9, 3.6)
    axes = figure.subplots()
    image = axes.imshow(values.T, vmin=0, vmax=most, aspect="auto", cmap=colours)
    axes.set(xlabel="layer", ylabel="query head", title=title)
    axes.locator_params(integer=True, min_n_ticks=1)
    figure.colorbar(image, label=label)
    plotting.save(figure, path)


def _by_position(reports: Sequence[Report], title: str, path: Path) -> None:
    figure = plotting.figure(9, 3.6)
    axes = figure.subplots()
    for report in reports:
        edges = [*range(0, report.tokens, BLOCK), report.tokens]
        axes.stairs(report.kl_by_block, edges, label=f"{report.tokens:,} tokens")
    axes.set(xlabel="position", ylabel="KL from dense, nats", title=title)
    axes.legend()
    plotting.save(figure, path)
