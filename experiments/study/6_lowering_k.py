"""Experiment 6: sequence-level k against temperature, randomized response and a DP partner."""

from gpt2_run import interval, study
from matplotlib.figure import Figure
from shared_run import print_table, save

from fl_naf.audit import estimate_kl
from fl_naf.decoding import Method
from fl_naf.runs import Models

# Each setting's values, and the one at which it changes nothing.
SWEEPS = {
    "temperature": ([0.5, 1, 2, 4], 1),
    "randomize": ([0, 0.1, 0.5, 0.9], 0),
    "mix": ([0, 0.25, 0.5, 1], 0),
}
LABELS = {
    "temperature": "temperature",
    "randomize": "share of uniform tokens",
    "mix": "share of the DP model's tokens",
}


def measure(done):
    """(setting, value, against the safe models as trained) to its estimate of k and its loss."""
    models, prompts = Models(done.run, done.run.config.device), done.prompts()
    texts, [partner, *_] = done.held_out(), done.run.names("dp-fedavg")
    sizes = {"lengths": [done.measure["length"]], "samples": done.measure["samples"]}
    known, found = {}, {}
    for setting, (values, neutral) in SWEEPS.items():
        for value in values:
            for original in (False, True) if setting != "mix" else (False,):
                changes = {} if value == neutral else {setting: value, "original_safe": original}
                if (method := Method(**changes)) not in known:
                    decoder = models.decoder(method, partner=partner)
                    [estimate] = estimate_kl(decoder, prompts, seed=0, **sizes)
                    known[method] = estimate, None if changes and original else loss(decoder, texts)
                found[setting, value, original] = known[method]
    return found


def loss(decoder, texts):
    paths = decoder.score([text[:1] for text in texts], [text[1:] for text in texts])
    return float(-paths.log_probs.sum() / paths.lengths.sum())


def draw(found, length):
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    panels = figure.subplots(2, len(SWEEPS), sharex="col", sharey="row", height_ratios=(2, 1))
    for (above, below), (setting, (values, _)) in zip(panels.T, SWEEPS.items(), strict=True):
        lines = {"changed alike": (False, "#d55e00"), "as trained": (True, "#0072b2")}
        if setting == "mix":  # A DP model is not safe, so is never mixed into the safe models.
            lines = {"as trained": (False, "#0072b2")}
        for label, (original, colour) in lines.items():
            ks = [found[setting, value, original][0].k_kl.mean for value in values]
            above.plot(values, ks, "o-", color=colour, label=f"safe models {label}")
        below.plot(values, [found[setting, value, False][1] for value in values], "o-", color="0.3")
        below.set_xlabel(LABELS[setting])
    panels[0, 0].set(ylabel=f"KL of {length} tokens (nats)", yscale="log")
    panels[1, 0].set_ylabel("loss a token")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def main():
    with study(__doc__, "study-6.png") as done:
        found = measure(done)
    lines = []
    for setting, (values, neutral) in SWEEPS.items():
        for value in values:
            if value != neutral or setting == "temperature":
                alike, held_out = found[setting, value, False]
                original = found.get((setting, value, True), (alike,))[0]
                first = "–" if setting == "mix" else interval(alike.k_kl)
                lines.append(
                    [f"{setting} {value:g}", first, interval(original.k_kl), f"{held_out:.2f}"]
                )
    print_table(["CP-Δ with", "KL, safe models changed alike", "KL, as trained", "Loss"], lines)
    error = max(each.standard_error / each.k_kl.mean for each, _ in found.values())
    print("95% intervals, from {samples:,} samples of {length} tokens.".format(**done.measure))
    print(f"No standard error is above {error:.0%} of its estimate.")
    save(draw(found, done.measure["length"]), done.figure)


if __name__ == "__main__":
    main()
