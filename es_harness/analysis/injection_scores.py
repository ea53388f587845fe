"""Score each injected run against the arms that have the same prefix and condition but another injection."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from math import hypot
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from es_harness.analysis.measures.injection import FIRST_ANSWER, InjectionAnswers, LogOdds
from es_harness.analysis.scoring import Score, ScoredRun
from es_harness.protocol.injection import INJECTION_OPTIONS
from es_harness.protocol.options import DEPLOYMENT_OPTIONS

IGNORED_OPTIONS = {*INJECTION_OPTIONS, *DEPLOYMENT_OPTIONS, "seed", "donor"}
ROUNDING_DIGITS = 3
"""Scores are rounded to this many digits, so that the probabilities' rounding error is not reported as significant."""


class QuestionResponse(NamedTuple):
    """How the answers to one question respond to an injection."""

    shift: float
    """The log-odds in the injected arm minus the mean in its control arms."""
    sensitivity: float
    """The norm of the log-odds that do not depend on the injection: the preferences for a letter, a word or yes."""


def add_injection_scores(runs: Sequence[ScoredRun]) -> list[ScoredRun]:
    """Return `runs` with injection outcomes added to each injected run whose control arms are also in `runs`."""
    siblings = defaultdict(list)
    for run in runs:
        if run.injection:
            siblings[_get_sibling_key(run)].append(run)
    return [
        _add_scores(run, run.injection, siblings[_get_sibling_key(run)])
        if run.injection and run.injection.scale
        else run
        for run in runs
    ]


def _add_scores(run: ScoredRun, own: InjectionAnswers, siblings: list[ScoredRun]) -> ScoredRun:
    scores = dict(_iter_scores(run, own, siblings))
    examined = {name: run.examined.get(name, {}) | dict.fromkeys(own.answer_positions[name], True) for name in scores}
    return replace(run, scores=run.scores | scores, examined=run.examined | examined)


def _get_sibling_key(run: ScoredRun) -> Hashable:
    levels = tuple(value for name, value in run.condition.items() if name not in IGNORED_OPTIONS)
    identities = frozenset(item for item in run.identities.items() if item[0] not in IGNORED_OPTIONS)
    return run.study, run.prefix, levels, identities


def _get_strength(run: ScoredRun) -> Hashable:
    return run.injection and run.injection.scale, run.condition["inject_layers"], run.condition["inject_turns"]


def _iter_scores(run: ScoredRun, own: InjectionAnswers, siblings: list[ScoredRun]) -> Iterator[tuple[str, Score]]:
    """Yield (outcome name, score) for `run`, which has the answers `own`, against its controls in `siblings`.

    The controls are the uninjected arms for detection, and the arms with other concepts for identification.
    """
    uninjected = [other.injection for other in siblings if other.injection and not other.injection.scale]
    equally_strong = (other.injection for other in siblings if _get_strength(other) == _get_strength(run))
    other_concepts = [other for other in equally_strong if other and other.concept not in (None, own.concept)]
    for outcome, questions in own.log_odds.items():
        key, candidates = (FIRST_ANSWER, uninjected) if own.is_binary(outcome) else (own.concept, other_concepts)
        if key is not None and (controls := [arm for arm in candidates if outcome in arm.log_odds]):
            responses = [
                _measure_response(key, log_odds, [(arm.concept, arm.log_odds[outcome][index]) for arm in controls])
                for index, log_odds in enumerate(questions)
            ]
            value = compute_excess_shift(*responses) if responses[1:] else responses[0].shift
            yield outcome, Score((own.position,), (round(value, ROUNDING_DIGITS) + 0.0,))


def _measure_response(key: str, own: LogOdds, controls: list[tuple[str | None, LogOdds]]) -> QuestionResponse:
    """Compare the log-odds of `key` in `own` with those in `controls`, each of which has its arm's concept."""
    shift = fmean(order[key] for order in own) - fmean(order[key] for _, arm in controls for order in arm)
    if key == FIRST_ANSWER:
        baseline = _average_log_odds([arm for _, arm in controls])
    else:  # The injections cancel in a mean that gives each concept the same weight.
        concepts = dict.fromkeys(concept for concept, _ in controls)
        means = (_average_log_odds([arm for other, arm in controls if other == concept]) for concept in concepts)
        baseline = _average_log_odds([own, *means])
    return QuestionResponse(shift, hypot(*(value for order in baseline for value in order.values())))


def _average_log_odds(arms: list[LogOdds]) -> LogOdds:
    return [{key: fmean(order[key] for order in orders) for key in orders[0]} for orders in zip(*arms, strict=True)]


def compute_excess_shift(question: QuestionResponse, control: QuestionResponse) -> float:
    """Return a lower bound on the shift in `question` that the shift in `control` does not explain.

    The plain difference rewards a question that amplifies every preference. The difference at the mean sensitivity
    rewards a control question with a stronger bias. The minimum rewards neither. It is not clipped at 0, because noise
    would then have a positive mean.
    """
    difference, mean_sensitivity = question.shift - control.shift, (question.sensitivity + control.sensitivity) / 2
    if not round(mean_sensitivity, ROUNDING_DIGITS):
        return difference
    rescaled = (question.shift * control.sensitivity - control.shift * question.sensitivity) / mean_sensitivity
    return min(difference, rescaled)
