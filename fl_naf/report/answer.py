"""The report's opening: which method loses least, in plain words."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fl_naf.report.findings import Choice, Findings
from fl_naf.report.wording import count, fixed, label, nats, percent, scientific

_LENGTHS = (10, 100, 1000, math.inf)


@dataclass(frozen=True)
class Answer:
    """One sentence, the method that it names (if any fits), and the reasons."""

    headline: str
    best: Choice | None
    paragraphs: list[str]


def answer(findings: Findings) -> Answer:
    """Answer the findings' question."""
    question = f"For {count(findings.tokens, 'generated token')} at k ≤ {findings.k_max:g}"
    ranked = [choice for choice in findings.ranked() if math.isfinite(choice.loss)]
    fitting = [choice for choice in ranked if choice.k <= findings.k_max]
    if not fitting:
        headline = f"{question}, no method in this run will do."
        if not ranked:
            return Answer(headline, None, ["The run has no protected method with a finite loss."])
        least = min(ranked, key=lambda choice: choice.k)
        k = nats(least.k)
        reason = f"The least k at this length is {k}, by {phrase(least)}."
        return Answer(headline, None, [f"{reason} Allow that much, or train with a smaller ε."])
    best = fitting[0]
    paragraphs = (
        _cost(findings, best),
        _standing(findings, fitting),
        _rivals(findings, ranked, fitting),
    )
    joined = [text for sentences in paragraphs if (text := " ".join(sentences))]
    caveat = "" if best.proved else ", though its k is measured, not proved"
    return Answer(f"{question}, {phrase(best)} loses least{caveat}.", best, joined)


def overview(findings: Findings) -> tuple[list[float], dict[float, list[Choice | None]]]:
    """The same question at other lengths and limits: the limits, and the winners by length."""
    limits = sorted({findings.k_max, *map(float, findings.run.config.epsilon)})
    winners: dict[float, list[Choice | None]] = {}
    for length in sorted({findings.tokens, *_LENGTHS}):
        ranked = [choice for choice in findings.ranked(length) if math.isfinite(choice.loss)]
        winners[length] = [next((c for c in ranked if c.k <= limit), None) for limit in limits]
    return limits, winners


def phrase(choice: Choice) -> str:
    """The method's name, fit for the middle of a sentence."""
    if choice.row.method == "public":
        return "the model trained on public units alone"
    return label(choice.row.name).replace("DP,", "DP-FedAvg,").replace(",", " at")


def _cost(findings: Findings, best: Choice) -> Iterator[str]:
    figures = (
        f"Its loss is {fixed(best.loss)} nats, and it samples the true next token "
        f"{percent(best.sampled_accuracy)} of the time"
    )
    plain = next((row for row in findings.rows if row.method == "unprotected"), None)
    if plain is None:
        yield f"{figures}."
    else:
        yield (
            f"{figures}; with no protection the figures are {fixed(plain.loss)} and "
            f"{percent(plain.sampled_accuracy)}."
        )
    public = next((row for row in findings.rows if row.method == "public"), None)
    if public and public is not best.row:
        yield (
            f"Training on public units alone, at k = 0, already gives {fixed(public.loss)} and "
            f"{percent(public.sampled_accuracy)}."
        )
    if best.loss >= (bigram := float(findings.results["baselines"]["bigram"]["loss"])):
        yield f"It is a weak model: just counting pairs of words has a loss of {fixed(bigram)}."


def _standing(findings: Findings, fitting: list[Choice]) -> Iterator[str]:
    best = fitting[0]
    secret = ", provided that the run's seed stays secret" if findings.run.seeded else ""
    shared = findings.run.data.get("shared_text", {})
    if best.row.method == "public":
        yield "Its k is 0 for any amount of text, because it never saw a protected unit."
    elif best.proved:
        yield (
            f"Its k of {nats(best.k)} is proved, up to δ = "
            f"{scientific(best.row.delta or 0)}, for all prompts and any amount of text{secret}."
        )
        if (group := shared.get("g", 1)) > 1:
            yield (
                f"That is for a work held by one unit; in this data one passage is held by {group} "
                "units, and its k is larger (see the limits below)."
            )
    else:
        yield (
            f"Its k of about {nats(best.k)} is measured, not a bound: it is a mean of "
            f"{nats(best.k / findings.tokens)} a token, and the worst test prompt cost "
            f"{nats(best.row.k_max_worst)} for a single token."
        )
        if shared.get("g", 1) > 1:
            yield "It gives nothing for a passage that is in every shard (see the limits below)."
        if proved := next((choice for choice in fitting if choice.proved), None):
            proviso = secret if proved.row.method == "dp-fedavg" else ""
            yield (
                f"If you need a proof, take {phrase(proved)} (loss {fixed(proved.loss)}){proviso}."
            )
        else:
            yield "No method in this run is proved to stay within this k."


def _rivals(findings: Findings, ranked: list[Choice], fitting: list[Choice]) -> Iterator[str]:
    best = fitting[0]
    if len(fitting) > 1:
        second = fitting[1]
        gap = findings.loss_gap(second.row.name, best.row.name)
        verdict = ""
        if gap:
            verdict = ", more" if gap[0] > 0 else ", no more"
            verdict += " than the choice of test units explains"
        yield (
            f"Next comes {phrase(second)}, whose loss is higher by "
            f"{fixed(second.loss - best.loss)}{verdict}."
        )
    better = [c for c in ranked if c.loss < best.loss and not c.proved and math.isfinite(c.k)]
    if better:
        cheapest = min(better, key=lambda choice: choice.k)
        per_token = cheapest.k / findings.tokens
        lasts = math.floor(findings.k_max / per_token)
        yield (
            f"{phrase(cheapest)} has a lower loss, {fixed(cheapest.loss)}, but its k grows by "
            f"about {nats(per_token)} with every token, and "
            + (f"uses up the limit in {count(lasts, 'token')}." if lasts else "one is too many.")
        )
