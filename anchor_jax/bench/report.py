"""The benchmark's rows, as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from anchor_jax.bench.rows import Row
from anchor_jax.system import plotting


def table(rows: Sequence[Row]) -> list[list[str]]:
    """A column for each row of results."""
    columns = [_cells(row) for row in rows]
    names = dict.fromkeys(name for column in columns for name in column)
    return [[name, *(column.get(name, "") for column in columns)] for name in names]


def decoding_table(rows: Sequence[Row]) -> list[list[str]]:
    def a_token(seconds: float) -> str:
        return f"{seconds * 1e3:,.1f} ms a token"

    times = [{"anchor-jax": row["seconds"], **row["baseline_seconds"]} for row in rows]
    head = ["context (synthetic)", *(f"{row['tokens']:,}" for row in rows)]
    lines = [[name, *(a_token(column[name]) for column in times)] for name in times[0]]
    reading = (a_token(row["read_seconds"]) for row in rows)
    return [head, *lines, ["reading the weights and the cache", *reading]]


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    figure = plotting.figure(8, 1.6 + 0.7 * len(rows))
    axes = figure.subplots()
    labels = [f"{r['tokens']:,} tokens, density {r['density']:.2f}\n{r['inputs']}" for r in rows]
    limits = [1 / row["density"] for row in rows]
    axes.barh(range(len(rows)), limits, color="#dde3ea", label="1 / density")
    bars = axes.barh(range(len(rows)), [r["speedup"] for r in rows], height=0.5, label="measured")
    axes.bar_label(bars, [f"{r['speedup']:.2f}x {r['baseline']}" for r in rows], padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), labels)
    axes.invert_yaxis()
    axes.set(xlabel="speedup over the fastest dense causal attention", title=title)
    axes.legend()
    plotting.save(figure, path)


def _cells(row: Row) -> dict[str, str]:
    def ms(seconds: float) -> str:
        return f"{seconds * 1e3:,.2f} ms"

    limits = {name: x for name in ("theta", "budget") if (x := row["config"][name]) is not None}
    cells = {
        "tokens": f"{row['tokens']:,}",
        "heads, KV heads, size": f"{row['heads']}, {row['kv_heads']}, {row['head_dim']}",
        "inputs": row["inputs"],
        "setting": " ".join(f"{name} {float(x):.3g}" for name, x in limits.items()) or "calibrated",
        "density": f"{row['density']:.3f}",
        "sparse": ms(row["seconds"]),
    }
    cells |= {name: ms(x) for name, x in row.get("baseline_seconds", {}).items()}
    cells |= {f"stage: {name}": ms(x) for name, x in row.get("stage_seconds", {}).items()}
    for key, name, form in (
        ("product_dtype", "products in", str),
        ("transformers_dtype", "transformers in", str),
        ("passes", "passes", str),
        ("speedup", "speedup", "{:.2f}x".format),
        ("share_of_limit", "share of the limit", "{:.0%}".format),
        ("tflops", "TFLOP/s, attended pairs", "{:.3g}".format),
        ("peak_bytes", "peak memory", lambda x: f"{x / 2**20:,.0f} MiB"),
        ("sampled_error", "error of sampled rows", "{:.1e}".format),
        ("speedup_over_transformers", "speedup over transformers", "{:.2f}x".format),
    ):
        if (value := row.get(key)) is not None:
            cells[name] = form(value)
    if theta := row.get("with_theta"):
        cells["with a theta"] = ms(theta["seconds"])
        cells["  its density"] = f"{theta['density']:.3f}"
        cells["  its speedup"] = f"{theta['speedup']:.2f}x"
    return cells
