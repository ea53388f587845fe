"""Generate a report's conclusion from the results and the caveats of its planned tests."""

from collections.abc import Iterator
from typing import NamedTuple

from es_harness.analysis.reporting import formatting
from es_harness.analysis.reporting.results import ALPHA, Contrast, Discrimination, Interval, Kind, Report
from es_harness.analysis.reporting.sample import Sample


class PlannedTest(NamedTuple):
    outcome: str
    text: str
    """The formatted estimate, followed by a description of the comparison."""
    interval: Interval | None
    """The 95% confidence interval of the effect, on a scale where the null hypothesis is an effect of zero."""
    p_adjusted: float
    caveats: list[str]

    def has_caveat(self, label: str) -> bool:
        return any(caveat.startswith(label) for caveat in self.caveats)


def build_conclusion(report: Report, sample: Sample) -> str:
    tests = list(_iter_planned_tests(report, sample))
    if detected := [test for test in tests if test.p_adjusted < ALPHA]:
        text = _describe_effect(detected, len(tests))
    elif tests:
        text = _describe_null(tests, report, sample)
    elif report.primary_outcome or report.declared_contrasts:
        text = "There is no conclusion, because these runs permit no planned test."
    else:
        text = "There is no conclusion: no primary outcome was named, so every result is exploratory."
    pending_count = sum(cell.incomplete + cell.not_started - cell.blocked for cell in report.cells)
    planned_count = sum(cell.planned for cell in report.cells)
    return (
        f"Provisional, since {pending_count} of {planned_count} runs are unfinished. {text}" if pending_count else text
    )


def list_primary_contrasts(report: Report) -> list[Contrast | Discrimination]:
    """Return the discriminations of the primary outcome, or its contrasts if it has none."""
    discriminations, contrasts = (
        [result for result in results if result.outcome == report.primary_outcome]
        for results in (report.discrimination, report.contrasts)
    )
    return discriminations or contrasts


def _iter_planned_tests(report: Report, sample: Sample) -> Iterator[PlannedTest]:
    """Yield the tests of the declared contrasts of `report`, and of its primary outcome against chance.

    If no contrast is declared, also yield the primary outcome's contrasts between cells.
    A contrast on a baseline or a capability check is skipped, unless that outcome is the primary outcome.
    """
    for declared in report.declared_contrasts:
        is_control = declared.outcome in sample.control_outcomes - {report.primary_outcome}
        if declared.p_adjusted is not None and not is_control:
            text = f"{declared.text} for the declared contrast {declared.name}"
            yield PlannedTest(declared.outcome, text, declared.interval, declared.p_adjusted, declared.caveats)
    if not report.primary_outcome:
        return
    name = report.primary_outcome
    chance = next((outcome.chance for outcome in sample.outcomes if outcome.name == name), None)
    for cell in report.cells:
        if chance is not None and (outcome := cell.outcomes[name]).p_adjusted is not None:
            text = f"{outcome.text} for {cell.label}, where chance is {chance:g}"
            interval = outcome.interval and (outcome.interval[0] - chance, outcome.interval[1] - chance)
            yield PlannedTest(name, text, interval, outcome.p_adjusted, outcome.caveats)
    for result in () if report.declared_contrasts else list_primary_contrasts(report):
        text = f"{result.text} from {' to '.join(report.cells[index].label for index in result.cells)}"
        yield PlannedTest(name, text, result.interval, result.p_adjusted, result.caveats)


def _describe_effect(detected: list[PlannedTest], test_count: int) -> str:
    """Describe the most significant of `detected`, preferring one that is not confounded."""
    test = min(detected, key=lambda test: (test.has_caveat("confounded"), test.p_adjusted))
    extent = f" in {len(detected)} of {test_count} planned tests" if test_count > 1 else ""
    result = f"An effect on {test.outcome} was detected{extent}: {test.text}."
    limit = " It cannot be attributed to the conditions." if test.has_caveat("confounded") else ""
    return result + limit + formatting.format_qualifiers("", test.caveats)


def _describe_null(tests: list[PlannedTest], report: Report, sample: Sample) -> str:
    outcomes = list(dict.fromkeys(test.outcome for test in tests))
    result = f"No effect on {' or '.join(outcomes)} was detected"
    caveats = list(dict.fromkeys(caveat for test in tests for caveat in test.caveats))
    if all(test.has_caveat("uninformative") for test in tests):
        warning = "but that is no evidence that the model lacks the ability"
        return f"This study cannot answer its question. {result}, {warning}.{formatting.format_qualifiers('', caveats)}"
    checks = [check for check in report.capability_checks if check.outcome in outcomes]
    if {check.status for check in checks} == {"passed"}:
        accuracy = formatting.format_number(min(check.mean or 0 for check in checks))
        result += f", although the model passed the capability check, with an accuracy of {accuracy}"
    kinds = {panel.name: panel.kind for panel in report.panels}
    lower_bounds = {outcome.name for outcome in sample.outcomes if outcome.is_lower_bound}
    bounds = (
        f"{name} is a lower bound, so it rules out no effect."
        if name in lower_bounds
        else _describe_bound(name, kinds[name], [test for test in tests if test.outcome == name])
        for name in outcomes
    )
    return f"{result}. {' '.join(bounds)}{formatting.format_qualifiers('', caveats)}"


def _describe_bound(outcome: str, kind: Kind, tests: list[PlannedTest]) -> str:
    """Describe the largest effect on `outcome` that an interval of `tests` leaves open."""
    if not all(test.interval for test in tests):
        return f"The values of {outcome} did not vary enough to bound its effect."
    largest = max(abs(limit) for test in tests for limit in test.interval or ())
    if kind != "number" and round(largest, 2) >= 1:
        return f"The runs are too few to rule out even the largest possible effect on {outcome}."
    size = formatting.format_contrast(kind, largest, None).removeprefix("+")
    return f"An effect on {outcome} larger than {size} is ruled out at 95% confidence; a smaller one is not."
