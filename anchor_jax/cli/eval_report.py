"""The results of `anchor-jax eval`, as tables."""

from collections.abc import Iterable

from anchor_jax.cli import options
from anchor_jax.evaluation import report
from anchor_jax.evaluation.cases import Summary
from anchor_jax.evaluation.comparison import Comparison, Recall
from anchor_jax.evaluation.decision import Decision
from anchor_jax.evaluation.jobs import Results, Search
from anchor_jax.evaluation.retrieval import Retrieval
from anchor_jax.selection.config import as_flags


def show(results: Results, setting: str) -> None:
    if results.search:
        _search(results.search)
        return
    if results.comparison:
        _comparison(results.comparison, setting)
        return
    print(setting)
    if results.fidelity:
        _fidelity(results.fidelity.values())
    answered = results.answered()
    if results.data:
        answered[f"your cases, metric {results.data['metric']}"] = results.data
    if answered:
        _retrieval(answered)


def show_decision(decision: Decision) -> None:
    print(f"\nOn {decision['tokens']:,} tokens:")
    times = "{sparse:.2f} s against {dense:.2f} s".format(**decision["seconds"])
    rows = [
        ["measured speedup", f"{decision['speedup']:.2f}x", times],
        ["KL of this setting", f"{decision['kl']:.5f}", ""],
    ]
    for name, kl in decision["yardsticks"].items():
        rows.append([f"KL of {name}", f"{kl:.5f}", "with dense attention"])
    options.print_table(rows)
    print(f"\nUse {decision['use']} attention: {decision['reason']}.")


def _search(search: Search) -> None:
    print(f"\nThe sparsest setting found on these {search.tokens:,} tokens has density")
    print(f"{search.scores['density']:.3f} and KL {search.scores['kl']:.2g}:\n")
    print(f"    {as_flags(search.config)}\n    {search.as_python}\n")
    print("It was measured on this text at this length. Check it on others with eval.")


def _fidelity(reports: Iterable[report.Report]) -> None:
    columns = [report.cells_of(x) for x in reports]
    print()
    options.print_table([[name, *(column[name] for column in columns)] for name in columns[0]])


def _retrieval(results: dict[str, Retrieval]) -> None:
    def scored(summary: Summary) -> str:
        return "{:.0%} ({:.0%} to {:.0%})".format(summary["score"], *summary["interval"])

    rows = [["score (95% interval)", "cases", "dense", "sparse", "same answer"]]
    for name, result in results.items():
        scores = [scored(result["dense"]), scored(result["sparse"])]
        rows.append([name, str(result["cases"]), *scores, f"{result['same_answer']:.0%}"])
    print()
    options.print_table(rows)


def _comparison(result: Comparison, setting: str) -> None:
    print(f"{result['tokens']:,} tokens; recall in layers {result['layers']}, KL with all sparse.")
    print("The other methods are our reimplementations, as masks.\n")
    rows = [["method", "density", "recall", "worst head", "density, all layers", "KL"]]
    thetas = [["theta", "density", "recall", "worst head"]]

    def cells(x: Recall) -> list[str]:
        return [f"{x['density']:.3f}", f"{x['recall']:.2%}", f"{x['worst_head']:.1%}"]

    for name, method in result["methods"].items():
        rows += [
            [name, *cells(x), f"{x['model_density']:.3f}", f"{x['kl']:.4f}"]
            for x in method["points"]
        ]
        thetas += [[f"{name}, {x['theta']}", *cells(x)] for x in method.get("by_theta", ())]
    options.print_table(rows)
    print()
    options.print_table(thetas)
    print(
        "\nThe op, with {}: density {density:.3f}, KL {kl:.4f}".format(setting, **result["setting"])
    )
