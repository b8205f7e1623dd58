"""The scores of `anchor-jax eval`, as tables."""

from typing import Any

from anchor_jax.cli import options
from anchor_jax.evaluation.haystacks import TASKS


def show(scores: dict[str, Any], setting: str) -> None:
    if search := scores.get("search"):
        print(f"\nThe sparsest setting found on these {search['tokens']:,} tokens has density")
        print(f"{search['density']:.3f} and KL {search['kl']:.2g}:\n")
        print(f"    {search['flags']}\n    {search['python']}\n")
        print("It was measured on this text at this length. Check it on others with eval.")
        return
    if "comparison" in scores:
        _comparison(scores["comparison"], setting)
        return
    print(setting)
    if "fidelity" in scores:
        _fidelity(scores["fidelity"])
    answered = {
        f"{name} at {int(length):,}": result
        for name in TASKS
        for length, result in scores.get(name, {}).items()
    }
    if "data" in scores:
        answered[f"your cases, metric {scores['data']['metric']}"] = scores["data"]
    if answered:
        _retrieval(answered)


def show_decision(x: dict[str, Any]) -> None:
    print(f"\nOn {x['tokens']:,} tokens:")
    times = "{sparse:.2f} s against {dense:.2f} s".format(**x["seconds"])
    options.print_table(
        [
            ["measured speedup", f"{x['speedup']:.2f}x", times],
            ["KL of this setting", f"{x['kl']:.5f}", ""],
        ]
        + [
            [f"KL of {name}", f"{kl:.5f}", "with dense attention"]
            for name, kl in x["yardsticks"].items()
        ]
    )
    print(f"\nUse {x['use']} attention: {x['reason']}.")


def _fidelity(by_length: dict[str, Any]) -> None:
    def cells(length: str, x: dict[str, Any]) -> dict[str, str]:
        recall, perplexities = x["recall"], (x["perplexity"], x["dense_perplexity"])
        worst = "layer {layer}, head {head}".format(**recall["worst_head_at"])
        return {
            "tokens": f"{int(length):,}",
            "density": f"{x['density']:.3f}",
            "KL from dense, nats": f"{x['kl']:.5f}",
            "top-1 agreement": f"{x['top1_agreement']:.1%}",
            "perplexity (dense)": "{:.3f} ({:.3f})".format(*perplexities)
            if all(perplexities)
            else "",
            "recall, mean": f"{recall['mean']:.2%}",
            "recall, worst head": f"{recall['worst_head']:.2%} ({worst})",
            "recall, worst 1% of rows": f"{recall['worst_1_percent']:.2%}",
        }

    columns = [cells(*item) for item in by_length.items()]
    print()
    options.print_table([[name, *(column[name] for column in columns)] for name in columns[0]])


def _retrieval(results: dict[str, Any]) -> None:
    def scored(x: dict[str, Any]) -> str:
        return "{:.0%} ({:.0%} to {:.0%})".format(x["score"], *x["interval"])

    print()
    options.print_table(
        [["score (95% interval)", "cases", "dense", "sparse", "same answer"]]
        + [
            [
                name,
                str(x["cases"]),
                scored(x["dense"]),
                scored(x["sparse"]),
                f"{x['same_answer']:.0%}",
            ]
            for name, x in results.items()
        ]
    )


def _comparison(result: dict[str, Any], setting: str) -> None:
    print(f"{result['tokens']:,} tokens; recall in layers {result['layers']}, KL with all sparse.")
    print("The other methods are our reimplementations, as masks.\n")
    rows = [["method", "density", "recall", "worst head", "density, all layers", "KL"]]
    thetas = [["theta", "density", "recall", "worst head"]]

    def cells(x: dict[str, float]) -> list[str]:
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
