"""The pictures of `anchor-jax eval --plots`, beside those of `report.py`."""

from pathlib import Path
from typing import Literal

import numpy as np

from anchor_jax.core.mask import Mask
from anchor_jax.evaluation import methods
from anchor_jax.evaluation.comparison import Activations, Comparison
from anchor_jax.evaluation.retrieval import Retrieval
from anchor_jax.models.calibration import Calibration, Setting, config_of
from anchor_jax.op.sparse import select
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import limit_of
from anchor_jax.system import plotting

_PIXEL = 4  # Queries and keys in one cell of the attention map.


def needle_grid(by_length: dict[int, Retrieval], title: str, path: Path) -> None:
    figure = plotting.figure(8, 3.6)
    figure.suptitle(title)
    depths = [f"{case['depth']:.0%}" for case in next(iter(by_length.values()))["by_case"]][::-1]
    left, right = figure.subplots(1, 2, sharey=True)
    kinds: tuple[Literal["dense", "sparse"], ...] = ("dense", "sparse")
    for axes, kind in zip((left, right), kinds, strict=True):
        grid = np.transpose(
            [[c[kind]["score"] for c in x["by_case"]][::-1] for x in by_length.values()]
        )
        axes.imshow(grid, vmin=-0.3, vmax=1.3, cmap="RdYlBu", aspect="auto")
        if len(depths) <= 12:
            for (row, column), score in np.ndenumerate(grid):
                axes.text(column, row, "found" if score else "missed", ha="center", va="center")
        every = max(1, len(depths) // 10)
        axes.set_xticks(range(len(by_length)), list(map(str, by_length)))
        axes.set_yticks(range(0, len(depths), every), depths[::every])
        axes.set(
            title=kind, xlabel="tokens", ylabel="the needle's depth" if kind == "dense" else ""
        )
    plotting.save(figure, path)


def against_density(results: Comparison, title: str, setting: str, path: Path) -> None:
    figure = plotting.figure(11, 4.6)
    figure.suptitle(f"{title}; the other methods are our reimplementations")
    left, right = figure.subplots(1, 2)
    own = results["setting"]
    right.plot(own["density"], own["kl"], "k*", markersize=14, label=f" {setting}")
    for name, result in results["methods"].items():
        style = {"linestyle": ":" if name.startswith("best") else "--" if "," in name else "-"}
        curve, points = result["curve"], result["points"]
        left.plot([x["density"] for x in curve], [1 - x["recall"] for x in curve], **style)
        right.plot(
            [x["model_density"] for x in points],
            [x["kl"] for x in points],
            marker="o",
            label=name,
            **style,
        )
    left.set(xlabel="density", ylabel="attention mass lost (1 - recall)", yscale="log")
    right.set(xlabel="density", ylabel="KL of the logits from dense, nats", yscale="log")
    figure.legend(loc="outside right center")
    plotting.save(figure, path)


def attention_map(saved: Activations, setting: Setting, path: Path) -> None:
    """Draws the head whose stripes add the most attention for each key that they keep."""
    config = config_of(setting)
    length, size = saved.query.shape[2], config.step * BLOCK
    starts = np.arange(length)[:, None] // size * size
    columns = np.arange(length)

    def look(at: tuple[int, ...]) -> tuple[np.ndarray, float]:
        query, key = saved.head(*at)
        limit = limit_of(config)
        if isinstance(setting, Calibration):
            limit = setting.budgets[saved.layers[at[0]]][at[1]]
        whole = Mask.causal(np.array([length], np.int32))
        stripes = select(query[None, :, None], key[None, :, None], whole, config, limit)
        return np.asarray(stripes.mask()[0, 0]), float(stripes.density[0, 0])

    def worth(at: tuple[int, ...]) -> float:
        mask, density = look(at)
        *_, last = methods.strips(*saved.head(*at))
        return float((np.asarray(last.weights) @ mask[-1]).mean() / density**4)

    at = max(np.ndindex(saved.query.shape[:2]), key=worth)
    mask, density = look(at)
    weights = np.concatenate(
        [
            np.pad(s.weights, ((0, 0), (0, length - s.stop)))
            for s in methods.strips(*saved.head(*at))
        ]
    )
    is_causal = columns <= columns[:, None]
    parts = {
        "sink": (is_causal & (columns < BLOCK), "#e6a117"),
        "window": (is_causal & (columns >= BLOCK) & (columns >= starts - BLOCK), "#4c9be8"),
        "stripes": (mask[columns // size], "#d7301f"),
    }
    recall = sum(weights[where].sum() for where, _ in parts.values()) / length

    def cells(x: np.ndarray) -> np.ndarray:
        return x.reshape(length // _PIXEL, _PIXEL, -1, _PIXEL).mean((1, 3))

    figure = plotting.figure(11, 5.4)
    figure.suptitle(f"Layer {saved.layers[at[0]]}, head {at[1]}")
    left, right = figure.subplots(1, 2, sharey=True)
    extent = (0, length, length, 0)
    shade = np.log10(np.maximum(cells(weights), 1e-12))
    for axes, alpha in ((left, 1.0), (right, 0.35)):
        axes.imshow(shade, cmap="Greys", vmin=-5.5, vmax=-2.5, alpha=alpha, extent=extent)
    for name, (where, colour) in parts.items():
        rgb = np.frombuffer(bytes.fromhex(colour[1:]), np.uint8) / 255
        opacity = np.sqrt(cells(where))[..., None] * 0.8
        right.imshow(np.dstack([np.broadcast_to(rgb, (*shade.shape, 3)), opacity]), extent=extent)
        right.fill([], [], colour, label=name)
    left.set(xlabel="key", ylabel="query", title="Dense attention (log scale)")
    right.set(xlabel="key", title=f"Computed: {density:.0%} of the pairs, {recall:.1%} of the mass")
    right.legend()
    plotting.save(figure, path)
