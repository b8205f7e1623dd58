"""The suite's results so far, as Markdown that is fit to send."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jax._src import lib  # JAX has no public way to ask which CUDA it uses.

import anchor_jax
from anchor_jax import backends, models
from anchor_jax.backends import toolchain
from anchor_jax.bench.rows import Row
from anchor_jax.bench.steps import Result, Step
from anchor_jax.system import hardware
from anchor_jax.system.terminal import plain

_HEAD = ("Measurement", "Backend", "Density", "Time", "Baseline", "Result", "H100 target")
_METHOD = (
    "The config is the default, in {dtype}. The op's inputs are synthetic, and the 8B model has "
    "Llama-3.1-8B's shape with random weights. In both, the first key's score is raised until the "
    "config reaches the density. A result is a speedup over the baseline, except that decoding's "
    "is its time over the time to read the weights and the cache once."
)


def setup() -> dict[str, str]:
    """What the figures depend on. Results under another setup are not mixed with them."""
    found = {
        "Hardware": hardware.describe(),
        "anchor-jax": f"{anchor_jax.__version__}, source {_source_digest()[:12]}",
    }
    if backends.Target.here().gpu is not None and lib.cuda_versions is not None:
        found["CUDA driver"] = str(lib.cuda_versions.cuda_driver_get_version())
        found["ptxas"] = ".".join(map(str, toolchain.ptxas_version() or ["not found"]))
        found["cuDNN"] = str(lib.cuda_versions.cudnn_get_version())
    return found


def _source_digest() -> str:
    folders = (Path(*models.__path__), Path(anchor_jax.__file__).with_name("nn"))
    files = [file for x in (*folders, Path(__file__).parent) for file in sorted(x.rglob("*.py"))]
    sources = [toolchain.source_digest().encode(), *(file.read_bytes() for file in files)]
    return hashlib.sha256(b"".join(sources)).hexdigest()


@dataclasses.dataclass(frozen=True)
class Summary:
    setup: Mapping[str, str]
    dtype: str
    steps: Sequence[Step]
    results: Mapping[str, Result]  # By the step's name.
    notes: Sequence[str]

    @property
    def backend(self) -> str:
        """The one that the suite went on with."""
        return self.steps[-1].backend

    @property
    def not_run(self) -> list[Step]:
        return [step for step in self.steps if step.name not in self.results]

    @property
    def failures(self) -> list[str]:
        return [f"{step.name}: {x['error']}" for step, x in self._done if "error" in x]

    @property
    def rows(self) -> list[Row]:
        found: list[Row] = []
        for step, result in self._done:
            rows: Sequence[Row] = result.get("results", ())
            found += [{"step": step.name, **row} for row in rows]
        return found

    @property
    def _done(self) -> list[tuple[Step, Result]]:
        return [(step, self.results[step.name]) for step in self.steps if step.name in self.results]

    def markdown(self) -> str:
        table = [
            (step.title, step.backend, *_cells(self.results.get(step.name)), step.target)
            for step in self.steps
        ]
        paragraphs = [
            "## anchor-jax bench --suite",
            "\n".join(f"- {name}: {x}" for name, x in self.setup.items()),
            _table([_HEAD, *table]),
            _METHOD.format(dtype=self.dtype),
            *(_stages(row) for row in self.rows if "stage_seconds" in row),
            *self.notes,
            # Indented, so that an error's text stays text.
            *(re.sub("(?m)^", "    ", plain(failure)) for failure in self.failures),
        ]
        if self.not_run:
            paragraphs.append("Not every step has run. The same command goes on from here.")
        return "\n\n".join(paragraphs) + "\n"


def outcome(result: Result) -> str:
    """In a line or a few."""
    return result.get("error") or ", ".join(filter(None, _cells(result)[1:]))


def _cells(result: Result | None) -> tuple[str, str, str, str]:
    """The density, the time, the baseline and the result."""
    if result is None:
        return "", "", "", "not run"
    if "error" in result:
        return "", "", "", "FAILED"
    if "worst_error" in result:
        return "", "", "", f"passed, error {result['worst_error']:.0e}"
    (row,) = result["results"]
    time = _ms(row["seconds"])
    if "read_seconds" in row:
        reading = f"{_ms(row['read_seconds'])} at {row['bytes_per_second'] / 1e9:,.0f} GB/s"
        return "", time, reading, f"{row['seconds'] / row['read_seconds']:.2f}x"
    density = f"{row['density']:.3f}"
    if "speedup" not in row:
        return density, time, "", ""
    baseline = f"{_ms(row['baseline_seconds'][row['baseline']])}, {row['baseline']}"
    return density, time, baseline, f"{row['speedup']:.2f}x"


def _stages(row: Row) -> str:
    times = ", ".join(f"{name} {_ms(x)}" for name, x in row["stage_seconds"].items())
    return f"{row['step']}: {times}."


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 1 else 0}f} ms"


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Padded, to be read in a terminal too."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
