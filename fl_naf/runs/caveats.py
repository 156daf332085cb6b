"""What must be said beside any guarantee of a run."""

from fl_naf.runs.folder import Run


def unprotected_units(run: Run) -> int:
    """How many of the data's own units stood in for public text.

    They count even without a warm start: the vocabulary and the defaults come from them too.
    """
    return 0 if run.data.get("public_source") else run.data.get("splits", {}).get("public", 0)


def public_caveat(run: Run) -> str | None:
    """What of the data was treated as public, so that no k covers it, or None if nothing was."""
    found = []
    if count := unprotected_units(run):
        found.append(
            f"Public units get no protection: {count:,} of the data's own units stood in for "
            "public text, which shapes every model."
        )
    if count := run.data.get("shared_text", {}).get("in_public"):
        found.append(
            f"No k covers the {count:,} passage{'s' * (count != 1)} of training units that the "
            "public text holds too."
        )
    if run.data.get("vocabulary") == "published" and not run.config.model.startswith("hf:"):
        found.append(
            "The published vocabulary was counted over the training units, and no k covers what "
            "it says about them."
        )
    return " ".join(found) or None
