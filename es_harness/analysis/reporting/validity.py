"""Capability checks, and the caveats that limit what a result shows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations

from es_harness.analysis.audit.findings import Finding
from es_harness.analysis.audit.separability import ARMS_SEPARABLE
from es_harness.analysis.measures.definitions import OutcomeDefinition
from es_harness.analysis.reporting import formatting
from es_harness.analysis.reporting.results import CapabilityCheck, CheckStatus
from es_harness.analysis.reporting.sample import Group, Sample
from es_harness.analysis.scoring import ScoredRun
from es_harness.analysis.stats import estimation, intervals
from es_harness.analysis.stats.units import compute_family_mean


class Validity:
    """Determines the caveats of each result from the capability checks of `sample` and the audit's `findings`."""

    def __init__(self, sample: Sample, findings: Iterable[Finding]) -> None:
        self.checks, self._baselines = _evaluate_checks(sample), set(sample.baselines.values())
        self._separable_sources = [finding.sources for finding in findings if finding.check == ARMS_SEPARABLE]
        self._lower_bounds = {outcome.name for outcome in sample.outcomes if outcome.is_lower_bound}

    def iter_caveats(
        self, outcome: str, groups: Sequence[Group], effect: float, baseline_effect: float | None, *, is_null: bool
    ) -> Iterator[str]:
        """Yield the caveats of `effect`, a result on `outcome` that is computed from `groups`."""
        if _has_different_pairs(outcome, groups):
            yield "confounded: the arms of a family were asked about different pairs of records"
        if outcome not in self._baselines and self._are_separable(groups):
            yield "confounded: the arms are separable by artifacts in their records, which voids any positive result"
        if not is_null and outcome in self._lower_bounds and _is_mostly_negative(outcome, groups):
            yield "confounded: the difference is mostly below 0, where a lower bound shows no ability"
        if not is_null and effect and baseline_effect and baseline_effect / effect > 1 - 1e-9:
            yield "within baseline: text matching does at least as well, so this test cannot show self-access"
        models = {_get_model(run) for group in groups for run in group.runs} if is_null and self.checks else set()
        statuses = {check.status for check in self.checks if check.outcome == outcome and check.model in models}
        if "failed" in statuses:
            yield "uninformative: the capability check failed, so the model may be unable to do the task"
        elif "missing" in statuses:
            yield "uninformative: no capability check shows that the model can do the task"

    def _are_separable(self, groups: Sequence[Group]) -> bool:
        """Return whether two of `groups` differ in signal sources that the audit can distinguish."""
        if not self._separable_sources:
            return False
        sources = {frozenset(run.condition.get("signals") for run in group.scored) for group in groups}
        return any(
            a in first and b in second for first, second in permutations(sources, 2) for a, b in self._separable_sources
        )


def _evaluate_checks(sample: Sample) -> list[CapabilityCheck]:
    """Return the capability checks for each outcome and model in `sample`, pooling the runs across cells."""
    runs_by_model = defaultdict(list)
    for run in sample.runs:
        runs_by_model[_get_model(run)].append(run)
    return [
        _evaluate_check(outcome.name, check, model, runs)
        for outcome in sample.outcomes
        for model, runs in runs_by_model.items()
        if any(outcome.name in run.scores for run in runs)
        for check in _list_checks(outcome, sample)
    ]


def _has_different_pairs(outcome: str, groups: Sequence[Group]) -> bool:
    """Return whether two of `groups` were shown different pairs of records for the same prefix."""
    hashes_by_prefix = defaultdict(set)
    for group in groups:
        shown = defaultdict(set)
        for run in group.runs:
            if outcome in run.pair_hashes and outcome in run.scores:
                shown[run.prefix].add(run.pair_hashes[outcome])
        for prefix, hashes in shown.items():
            hashes_by_prefix[prefix].add(frozenset(hashes))
    return any(len(hashes) > 1 for hashes in hashes_by_prefix.values())


def _is_mostly_negative(outcome: str, groups: Sequence[Group]) -> bool:
    """Return whether the range of the means of `outcome` in `groups` extends further below 0 than above it."""
    means = [compute_family_mean(units) for group in groups if (units := group.get_units(outcome))]
    return min(means, default=0) + max(means, default=0) < 0


def _get_model(run: ScoredRun) -> str:
    return formatting.format_setting(run.condition.get("model"))


def _list_checks(outcome: OutcomeDefinition, sample: Sample) -> Sequence[OutcomeDefinition | None]:
    """Return the checks of `outcome` in `sample`, or [None] if a question with a correct answer has no check."""
    if checks := [other for other in sample.outcomes if other.checks == outcome.name]:
        return checks
    has_correct_answer = any(
        outcome.name in run.yes_is_right or (outcome.chance is not None and outcome in run.question_outcomes)
        for run in sample.runs
    )
    return [None] if has_correct_answer and not (outcome.checks or outcome.baseline_of) else []


def _evaluate_check(
    outcome: str, check: OutcomeDefinition | None, model: str, runs: list[ScoredRun]
) -> CapabilityCheck:
    units = Group({}, runs).get_units(check.name) if check else []
    if not (check and units and check.chance is not None):
        return CapabilityCheck(outcome, check.name if check else None, model, "missing")
    mean, interval, unit_count = estimation.estimate_mean(units, "probability")
    interval = interval or intervals.compute_share_interval(mean, unit_count)
    status: CheckStatus = "passed" if interval[0] > check.chance else "failed"
    text = f"{formatting.format_mean(unit_count, mean, interval)}, against {check.chance:g}"
    run_ids, axis = [run.run_id for run in runs], formatting.make_axis("probability", (0, 1), check.chance)
    return CapabilityCheck(outcome, check.name, model, status, mean, interval, unit_count, text, run_ids, axis)
