"""What must be said beside any guarantee of a run."""

from fl_naf.runs.folder import Run


def public_caveat(run: Run) -> str | None:
    """That authors of the data stood in for public text, or None if none did.

    It is said even without a warm start: the vocabulary and the defaults come from them too.
    """
    count = run.data.get("splits", {}).get("public", 0)
    if run.data.get("public_source") or not count:
        return None
    return (
        f"Public units get no protection: {count:,} of the data's own units stood in for public "
        "text, which shapes every model."
    )
