"""Experiment 4: sequence-level k against length, for a fine-tuned GPT-2 under token-level CP-Δ."""

import numpy as np
from gpt2_run import interval, study
from matplotlib.figure import Figure
from shared_run import print_table, save

from fl_naf.audit import estimate_kl
from fl_naf.decoding import Method
from fl_naf.runs import Models


def draw(found):
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes, lengths = figure.subplots(), [each.length for each in found]
    low, high = ([getattr(each.k_kl, end) for each in found] for end in ("low", "high"))
    axes.plot(lengths, [each.k_kl.mean for each in found], "o-", color="#d55e00", label="KL")
    axes.fill_between(lengths, low, high, color="#d55e00", alpha=0.15, lw=0, label="95% interval")
    sums = [each.path_k_max for each in found]
    axes.plot(lengths, sums, "s--", color="#0072b2", label="mean sum of per-token max divergences")
    axes.set(xlabel="tokens generated", ylabel="k of the whole output (nats)")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend(frameon=False)
    return figure


def main():
    with study(__doc__, "study-4.png") as done:
        models = Models(done.run, done.run.config.device)
        decoder, measure = models.decoder(Method("cp-delta-max")), done.measure
        found = estimate_kl(
            decoder,
            done.prompts(),
            measure["lengths"],
            samples=measure["samples_by_length"],
            seed=0,
        )
    print_table(
        [
            "Tokens",
            "KL (95% interval)",
            "Standard error",
            "KL a token",
            "Mean summed max divergence",
        ],
        [
            [
                str(each.length),
                interval(each.k_kl),
                f"{each.standard_error:.2f}",
                f"{each.k_kl.mean / each.mean_tokens:.3f}",
                f"{each.path_k_max:.2f}",
            ]
            for each in found
        ],
    )
    lengths, ks = np.array([(each.length, each.k_kl.mean) for each in found]).T
    slope = lengths @ ks / (lengths @ lengths)
    explained = 1 - np.sum((ks - slope * lengths) ** 2) / np.sum((ks - ks.mean()) ** 2)
    print(
        f"A line through the origin has slope {slope:.3f} nats a token, and R² = {explained:.4f}."
    )
    print(f"The intervals are approximate, from {found[0].samples:,} samples.")
    save(draw(found), done.figure)


if __name__ == "__main__":
    main()
