"""Generate a report's summary paragraphs (design, results, audit and scope), which every output format shows."""

from collections.abc import Iterator, Sequence
from string import Template

from msgspec.structs import replace

from es_harness.analysis.reporting import formatting
from es_harness.analysis.reporting.conclusion import build_conclusion, list_primary_contrasts
from es_harness.analysis.reporting.results import (
    ALPHA,
    Contrast,
    Discrimination,
    Interval,
    Kind,
    LinearContrast,
    Report,
)
from es_harness.analysis.reporting.sample import Sample

SIGNALS = (
    "Under live signals the model reads records of its own inference. Decoy signals show those of another "
    "conversation as it runs, and recorded signals those of an earlier run, the donor."
)
FAMILIES = "The unit of analysis is the family: all runs that continue the same guided practice or other prefix."
PLACEHOLDERS = {"sequence": "N", "quote": "[a quote]", "a": "[a record]", "b": "[a record]", "concepts": "[a list]"}
SCOPE = (
    "The behaviour was elicited by the harness's prompts and records. "
    "It is no evidence of experience or of spontaneous introspection."
)


def add_summary(report: Report, sample: Sample) -> Report:
    if not sample.runs:
        return report
    paragraphs = [" ".join(_iter_design_sentences(sample)), *_iter_results(report), _describe_audit(report), SCOPE]
    return replace(report, conclusion=build_conclusion(report, sample), summary=paragraphs)


def _describe_audit(report: Report) -> str:
    threats = [summary.check for summary in report.audit if not summary.weak]
    if threats:
        return f"The audit found threats to validity, which are explained below: {', '.join(threats)}."
    return "The audit has only weak findings." if report.audit else "The audit found nothing."


def _iter_design_sentences(sample: Sample) -> Iterator[str]:
    runs = sample.runs
    models = ", ".join(dict.fromkeys(formatting.format_setting(run.condition.get("model")) for run in runs))
    scored = [run for group in sample.groups for run in group.scored]
    factors = f", compared by {' and '.join(sample.by)}" if sample.by else ""
    yield f"Model: {models}. Scored runs: {len(scored)} of {len(runs)}{factors}."
    if "signals" in sample.by:
        yield SIGNALS
    if any(run.family != run.run_id for run in runs):
        yield FAMILIES
    if primary := next((outcome for outcome in sample.outcomes if outcome.name == sample.primary), None):
        yield f"The primary outcome is {primary.name}. {primary.about}".strip()
        wordings = (wording for study in sample.studies for wording in study.wordings.values())
        questions = (wording.questions.get(primary.name) for wording in wordings)
        for text in dict.fromkeys(" ".join(question.text.split()) for question in questions if question):
            yield f'The model was asked: "{Template(text).safe_substitute(PLACEHOLDERS)}"'


def _iter_results(report: Report) -> Iterator[str]:
    """Yield the summary paragraphs for the results in `report`.

    They cover the declared contrasts (or those of the primary outcome if there are none), the primary outcome against
    chance, the most significant difference in discrimination, and the capability checks.
    """
    kinds, primary = {panel.name: panel.kind for panel in report.panels}, report.primary_outcome or ""
    for contrast in report.declared_contrasts:
        yield _describe_linear_contrast(contrast, kinds.get(contrast.outcome, "number"))
    if primary in kinds:
        yield from _iter_chance_results(report, primary)
        if not report.declared_contrasts and (contrasts := list_primary_contrasts(report)):
            yield _describe_contrasts(report, contrasts, kinds[primary])
    interactions = [contrast for contrast in report.discrimination_contrasts if contrast.outcome == primary]
    tested = [contrast for contrast in interactions if contrast.p is not None]
    # A study cannot declare a contrast that spans two studies.
    if tested and (len(report.studies) > 1 or not report.declared_contrasts):
        strongest = min(tested, key=lambda contrast: contrast.p or 0)
        selection = f"Of {len(tested)} differences in discrimination, this has the smallest p. " if tested[1:] else ""
        yield selection + _describe_linear_contrast(strongest, "probability")
    outcomes = {primary, *(contrast.outcome for contrast in report.declared_contrasts)}
    for check in report.capability_checks:
        if check.outcome in outcomes:
            result = "is missing" if check.status == "missing" else f"{check.status}: {check.text}"
            yield f"For {check.model}, the capability check of {check.outcome} {result}."


def _describe_linear_contrast(contrast: LinearContrast, kind: Kind) -> str:
    subject = f"The contrast {contrast.name} of {contrast.outcome} ({contrast.about})"
    qualifiers = formatting.format_qualifiers(contrast.baseline_text, contrast.caveats)
    if contrast.p_adjusted is None:
        return f"{subject} has no estimate.{qualifiers}"
    finding = "differs" if contrast.p_adjusted < ALPHA else "was not shown to differ"
    result = f"{subject} {finding} from zero: {contrast.text}, adjusted p = {contrast.adjusted_text}."
    equivalence = contrast.equivalence_text and f" Equivalence test: {contrast.equivalence_text}."
    return f"{result}{_describe_interval(contrast.interval, kind, contrast.caveats)}{equivalence}{qualifiers}"


def _describe_contrasts(report: Report, contrasts: Sequence[Contrast | Discrimination], kind: Kind) -> str:
    strongest = min(contrasts, key=lambda contrast: contrast.p)
    significant_count = sum(contrast.p_adjusted < ALPHA for contrast in contrasts)
    first, second = (report.cells[index].label for index in strongest.cells)
    finding = "differs" if significant_count else "was not shown to differ"
    counted = (
        "discriminations (contrasts with a cell in which yes is right)"
        if isinstance(strongest, Discrimination)
        else "contrasts"
    )
    selection = f"In {significant_count} of {len(contrasts)} {counted} adjusted p is below {ALPHA}. The smallest p is"
    return (
        f"The outcome {strongest.outcome} {finding} between conditions. "
        f"{selection if contrasts[1:] else 'The difference is'} from {first} to {second}: "
        f"{strongest.text}, adjusted p = {formatting.format_p_value(strongest.p_adjusted)}."
        f"{_describe_interval(strongest.interval, kind, strongest.caveats)}"
        f"{formatting.format_qualifiers(strongest.baseline_text, strongest.caveats)}"
    )


def _iter_chance_results(report: Report, name: str) -> Iterator[str]:
    if tested := [(cell, outcome) for cell in report.cells if (outcome := cell.outcomes[name]).p is not None]:
        cell, strongest = min(tested, key=lambda entry: entry[1].p or 0)
        count = sum((outcome.p_adjusted or 0) < ALPHA for _, outcome in tested)
        yield (
            f"The outcome {name} differs from chance in {count} of {len(tested)} conditions. "
            f"The smallest p is for {cell.label}: {strongest.text}, {strongest.chance_text}."
            f"{formatting.format_qualifiers(strongest.baseline_text, strongest.caveats)}"
        )


def _describe_interval(interval: Interval | None, kind: Kind, caveats: Sequence[str]) -> str:
    if any(caveat.startswith("uninformative") for caveat in caveats):  # Such an interval rules out no ability.
        return ""
    if not interval:
        return " The values did not vary enough for an interval."
    low, high = (formatting.format_contrast(kind, limit, None) for limit in interval)
    return f" Its 95% interval rules out effects below {low} and above {high}, and leaves those between open."
