"""The settings of a decoding method, checked once, and the bound that follows from them alone."""

import math
from dataclasses import KW_ONLY, dataclass

from fl_naf.decoding.span import Span
from fl_naf.errors import InputError, check_count, check_number

COMBINING = ("cp-delta-max", "cp-delta-kl", "cp-delta-chernoff")
FILTERING = ("cp-kappa", "cp-kappa-smooth")
# Each of these samples a model as it is, within one of the limits listed.
PRESCRIBING = {
    "budgeted": ("k_max",),
    "projection": ("k_token", "k_max", "excess"),
    "interpolation": ("k_token", "k_max"),
    "anchored": ("k_kl",),
}
SEQUENCE = tuple(f"sequence-{name}" for name in (*COMBINING[:2], *FILTERING))
METHODS = ("plain", *COMBINING, *FILTERING, *PRESCRIBING, *SEQUENCE)
"""The names that a `Method` may have."""
_LIMITS = ("k_max", "k_token", "excess", "k_kl")


@dataclass(frozen=True)
class Method:
    """How to decode. Every k is in nats.

    A token's distribution is built in this order: `temperature` and `randomize` change every
    model, the method combines them, `mix` adds a partner, `top_p` or `greedy` truncates, and the
    limit and `span` come last. So they, and every k reported, describe what is really sampled.

    Parameters
    ----------
    name
        One of `METHODS`. ``plain`` samples a model as it is, and measures its k.
    k_max
        A limit on the max divergence of the whole output, for any method but ``anchored`` and
        ``sequence-cp-delta-kl``. Meeting it may mean abstaining.
    k_token
        A limit on the max divergence of each token.
    excess
        Limit each token to this much above CP-Δ's k, the least that is possible.
    k_kl
        A limit on the KL divergence of the whole output from a single safe model. It holds on
        average over outputs, and not for each.
    pace
        Whether `k_max` or `k_kl` is released ``"even"``-ly, token by token, or all ``"upfront"``.
        By default upfront for CP-Δ, which spends only what it must, and otherwise evenly.
    kappa
        The threshold of CP-κ (3 by default) and of whole-sequence CP-Δ (0).
    temperature, randomize
        Temper every model, then give this share of its probability to the uniform distribution.
        The safe models are changed alike, and k is against the changed ones.
    original_safe
        Measure and limit k against the safe models as they were trained.
    mix
        The share of tokens drawn from the decoder's partner, a public or a DP model.
    top_p, greedy
        Sample from the likeliest tokens that hold this much probability, or take the likeliest.
    shards_per_work
        The most shards that hold any one work; by default, all but one.
    attempts
        A whole-sequence method abstains after this many rejections.
    trials, confidence
        A whole-sequence method also runs this many trials, to bound k from its acceptance rate.
    span
        Keep the span bound, over any token-level method and beside any limit: a `Span`, or the
        pair (K, γ). Meeting it may mean abstaining.
    """

    name: str = "cp-delta-max"
    _: KW_ONLY
    k_max: float | None = None
    k_token: float | None = None
    excess: float | None = None
    k_kl: float | None = None
    pace: str | None = None
    kappa: float | None = None
    temperature: float = 1.0
    randomize: float = 0.0
    original_safe: bool = False
    mix: float = 0.0
    top_p: float = 1.0
    greedy: bool = False
    shards_per_work: int | None = None
    attempts: int = 100
    trials: int = 0
    confidence: float = 0.95
    span: Span | None = None

    def __post_init__(self) -> None:
        if isinstance(self.span, tuple | list) and len(self.span) == 2:
            vars(self)["span"] = Span(*self.span)
        if not isinstance(self.span, Span | None):
            raise InputError(f"span must be a Span or the pair (K, γ), not {self.span!r}.")
        if self.name not in METHODS:
            raise InputError(f"There is no method {self.name!r}. Use one of {', '.join(METHODS)}.")
        for name in (*_LIMITS, "kappa"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), at_least=0)
        check_number("temperature", self.temperature, above=0)
        check_number("randomize", self.randomize, at_least=0, at_most=1)
        check_number("mix", self.mix, at_least=0, at_most=1)
        check_number("top_p", self.top_p, above=0, at_most=1)
        check_number("confidence", self.confidence, above=0, below=1)
        check_count("attempts", self.attempts)
        check_count("trials", self.trials, at_least=0)
        if self.pace not in (None, "even", "upfront"):
            raise InputError(f"pace must be even or upfront, not {self.pace!r}.")
        self._check_limit()
        self._check_options()

    @property
    def whole_sequence(self) -> bool:
        """Whether whole texts are drawn, then accepted or rejected."""
        return self.name in SEQUENCE

    @property
    def needs_model(self) -> bool:
        """Whether it draws from a model besides the safe ones."""
        return "cp-delta" not in self.name

    @property
    def truncates(self) -> bool:
        """Whether top-p or greedy choice is on."""
        return self.greedy or self.top_p < 1

    @property
    def limit(self) -> str | None:
        """Which of the limits is set."""
        return next((name for name in _LIMITS if getattr(self, name) is not None), None)

    @property
    def capped(self) -> bool:
        """Whether a limit or the span bound can change the distribution."""
        return bool(self.limit or self.span)

    def allowance(self, position: int, length: int) -> float:
        """How much of the whole output's limit the first `position` of `length` tokens may use."""
        total = self.k_kl if self.k_max is None else self.k_max
        upfront = self.pace == "upfront" or (self.pace is None and self.name in COMBINING)
        return (total or 0.0) * (1 if upfront else position / length)

    def rejection(self) -> tuple[float, int]:
        """κ and the attempt limit. Under `k_max`, κ + log(attempts) is within it."""
        if self.kappa is not None:
            kappa = self.kappa
        elif self.k_max is None:
            kappa = 3.0 if self.needs_model else 0.0
        else:
            kappa = max(0.0, self.k_max - math.log(self.attempts))
        if self.k_max is None or kappa + math.log(self.attempts) <= self.k_max + 1e-12:
            return kappa, self.attempts
        return kappa, math.floor(math.exp(self.k_max - kappa))

    def proved_k_max(self, length: int) -> float | None:
        """The max divergence that no output of up to `length` tokens exceeds, if one is set."""
        if self.k_max is not None:
            return float(self.k_max)
        if self.whole_sequence and self.name != "sequence-cp-delta-kl":
            kappa, attempts = self.rejection()
            return kappa + math.log(attempts)
        return None if self.k_token is None else float(self.k_token * length)

    def token_ceiling(self, vocabulary_size: int) -> float | None:
        """The bound on each token's max divergence that randomized response gives by itself."""
        if not self.randomize or self.original_safe or self.whole_sequence:
            return None
        least = self.randomize / vocabulary_size
        reshaped = self.truncates or self.capped or self.name not in ("plain", "cp-delta-max")
        return math.log((1 if reshaped else 1 - self.randomize + least) / least)

    def _check_limit(self) -> None:
        given = [name for name in _LIMITS if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(f"Set one limit, not both {given[0]} and {given[1]}.")
        allowed = PRESCRIBING.get(self.name, _LIMITS[:3])
        if self.whole_sequence:
            allowed = () if self.name == "sequence-cp-delta-kl" else ("k_max",)
        if self.name in PRESCRIBING and not given:
            raise InputError(f"The method {self.name} needs a limit: set {' or '.join(allowed)}.")
        if given and given[0] not in allowed:
            remedy = f"Set {' or '.join(allowed)}, or use" if allowed else "Use"
            raise InputError(
                f"The method {self.name} cannot meet {given[0]}. {remedy} the method "
                f"{next(name for name, limits in PRESCRIBING.items() if given[0] in limits)}."
            )

    def _check_options(self) -> None:
        if self.kappa is not None and not (self.whole_sequence or self.name in FILTERING):
            raise InputError(f"The method {self.name} has no kappa. Use cp-kappa, or leave it out.")
        if not self.whole_sequence:
            if self.trials:
                raise InputError(
                    f"The k of {self.name} is an exact sum, and needs no trials. Leave them out, "
                    "or use a method whose name starts with sequence-."
                )
            return
        if self.span:
            raise InputError(
                f"The span bound is kept token by token, and {self.name} draws whole texts. Use a "
                "token-level method."
            )
        if self.k_max is not None and (self.kappa or 0) > self.k_max:
            raise InputError(f"kappa={self.kappa:g} is already above k_max. Lower it.")
        if not self.needs_model and (self.truncates or self.mix or self.original_safe):
            raise InputError(
                f"{self.name} draws from the safe models as they are, so takes no top_p, greedy, "
                "mix or original_safe. Leave those out, or use sequence-cp-kappa."
            )
