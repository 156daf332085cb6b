"""Experiment 3: k on each test prompt, for CP-Δ and for hard CP-κ at each κ."""

import numpy as np
from matplotlib.figure import Figure
from shared_run import bound, finished_run, print_table, save

COLOURS = {
    "cp-delta-max": "#d55e00",
    "cp-delta-kl": "#e69f00",
    "cp-delta-control": "#69717c",
    "cp-kappa": "#0072b2",
}
DIVERGENCES = {"k_max": "max divergence", "k_kl": "KL divergence"}


def draw(rows, scores):
    figure = Figure(figsize=(8, 0.8 + 0.6 * len(rows)), layout="constrained")
    panels = figure.subplots(len(rows), 2, sharex="col", squeeze=False)
    for pair, row in zip(panels, rows, strict=True):
        for axes, key in zip(pair, DIVERGENCES, strict=True):
            if histogram := scores[row.name].get(f"{key}_histogram"):
                edges = np.linspace(0, histogram["upper"], len(histogram["counts"]) + 1)
                axes.stairs(histogram["counts"], edges, fill=True, color=COLOURS[row.method])
                axes.plot(edges[-1], 0, "|", color="black", clip_on=False)
            axes.set_yticks([])
        pair[0].set_ylabel(row.name, rotation=0, ha="right", va="center")
    for axes, divergence in zip(panels[-1], DIVERGENCES.values(), strict=True):
        axes.set_xlabel(f"k of one token ({divergence}, nats)")
        axes.set_xlim(left=0)
    figure.suptitle("Test prompts by k. A tick marks the worst.", fontsize=10)
    return figure


def main():
    rows, results, path = finished_run(__doc__, "study-3.png")
    listed = [row for row in rows if row.method in COLOURS]
    scores, train_k = results["test"]["scores"], results["train_k"]
    keys = [key + figure for key in DIVERGENCES for figure in ("", "_p99", "_worst")]
    header = ["Method", "Prompts", "Max: mean", "p99", "worst", "KL: mean", "p99", "worst"]
    lines = []
    for row in listed:
        test, train = ([bound(k[row.name].get(key)) for key in keys] for k in (scores, train_k))
        lines += [
            [row.name, "test", *test, f"{row.abstain_rate:.2%}"],
            ["", "training", *train, ""],
        ]
    print_table([*header, "Abstains"], lines)
    if reversals := results["test"]["kappa_reversals"]:
        print("The share of prompts on which the lower κ has the higher k:\n")
        print_table(
            ["κ", "Max divergence", "KL"],
            [
                [f"{r['lower']:g} against {r['higher']:g}", f"{r['k_max']:.2%}", f"{r['k_kl']:.2%}"]
                for r in reversals
            ],
        )
    print(f"k is in nats for one token, exact on each of {results['test']['tokens']:,} prompts.")
    save(draw(listed, scores), path)


if __name__ == "__main__":
    main()
