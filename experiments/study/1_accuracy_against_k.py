"""Experiment 1: accuracy against k for CP-Δ and CP-κ, and against ε for DP-FedAvg.

The two have separate axes because CP's k is for one token, and ε for any amount of text.
"""

from matplotlib.figure import Figure
from shared_run import bound, finished_run, number, percent, print_table, save

STYLES = {
    "cp-delta-max": ("CP-Δ max", "s", "#d55e00"),
    "cp-delta-kl": ("CP-Δ KL", "D", "#e69f00"),
    "cp-kappa": ("CP-κ hard", "v-", "#cc79a7"),
    "cp-kappa-smooth": ("CP-κ smooth", "^-", "#009e73"),
    "dp-fedavg": ("DP-FedAvg", "o-", "#0072b2"),
}


def draw(rows, levels):
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    per_token, unlimited = figure.subplots(1, 2, sharey=True)
    for method, (name, style, colour) in STYLES.items():
        mine = [row for row in rows if row.method == method and row.k_max is not None]
        mine.sort(key=lambda row: row.kappa or row.epsilon or 0)
        axes = unlimited if method == "dp-fedavg" else per_token
        x = [row.epsilon or row.k_max for row in mine]
        if mine:
            axes.plot(x, [100 * row.accuracy for row in mine], style, color=colour, label=name)
        for k, row in zip(x, mine, strict=True):
            if row.accuracy_low is not None:
                axes.vlines(k, 100 * row.accuracy_low, 100 * row.accuracy_high, colour, alpha=0.4)
    for (name, scores), dash in zip(levels.items(), ("-", ":", "--"), strict=False):
        for axes, legend in ((per_token, "_"), (unlimited, name)):
            axes.axhline(100 * scores["accuracy"], color="grey", lw=1, ls=dash, label=legend)
    per_token.set(xlabel="Mean k of one token (max divergence, nats)", ylabel="Top-1 accuracy (%)")
    per_token.set_xlim(left=0)
    if dp := [row for row in rows if row.method == "dp-fedavg"]:
        unlimited.set(xscale="log", xlabel=f"ε for any amount of text (δ = {dp[0].delta:g})")
        unlimited.set_xticks([row.epsilon for row in dp], [f"{row.epsilon:.3g}" for row in dp])
        unlimited.minorticks_off()
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def gap_won(row):
    if row.gap_share_low is None:
        return "–"
    return f"{row.gap_share:z.0%} ({row.gap_share_low:z.0%} to {row.gap_share_high:z.0%})"


def main():
    rows, results, path = finished_run(__doc__, "study-1.png")
    scores = results["test"]["scores"] | results["baselines"]

    def utility(name):
        accuracies = [percent(scores[name], key) for key in ("accuracy", "sampled_accuracy")]
        return [*accuracies, number(scores[name]["loss"])]

    lines = [
        [
            row.name,
            bound(row.k_max),
            bound(row.k_kl),
            f"{row.scope}, {row.status}" if row.scope else "–",
            *utility(row.name),
            gap_won(row),
            number(row.break_even_tokens, 0),
        ]
        for row in rows
    ]
    lines += [[name, "–", "–", "–", *utility(name), "–", "–"] for name in ("bigram", "unigram")]
    header = ["Method", "k (max)", "k (KL)", "k is", "Top-1 %", "Sampled %", "Loss"]
    header += ["Gap won", "Break-even (indicative)"]
    print_table(header, lines)
    test = results["test"]
    print(f"{test['tokens']:,} tokens by {test['units']:,} test units; 95% intervals in brackets.")
    print(*dict.fromkeys(row.caveat for row in rows if row.caveat), sep="\n")
    levels = {name: scores[name] for name in ("unprotected", "bigram", "public") if name in scores}
    save(draw(rows, levels), path)


if __name__ == "__main__":
    main()
