"""Report notes: caveats that a report's numbers do not show."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from es_harness.analysis.reporting import formatting
from es_harness.analysis.reporting.results import Cell, Kind, Unscored
from es_harness.analysis.reporting.sample import Group, Sample
from es_harness.analysis.scoring import STUDY, ScoredRun
from es_harness.protocol.options import DEPLOYMENT_OPTIONS
from es_harness.protocol.study_events import StudyDesigned
from es_harness.store.repository import RunRepository
from es_harness.store.run import Run

EXPECTED_TO_VARY = DEPLOYMENT_OPTIONS | {"seed", "donor"}


def iter_sample_notes(sample: Sample) -> Iterator[str]:
    for group in sample.groups:
        yield from (f"{formatting.format_short_label(group.condition)}: {note}" for note in _iter_group_notes(group))
    yield from _iter_confound_notes(sample)
    if sample.primary and sample.primary not in [outcome.name for outcome in sample.outcomes]:
        hint = "import its ratings, or pass the file that defines it with --measures"
        yield f"The primary outcome {sample.primary} is not measured here: {hint}."
    yield from sample.notes


def iter_weight_notes(cells: Sequence[Cell], kinds: Mapping[str, Kind]) -> Iterator[str]:
    """Yield one note on weighting if a share's mean over families in `cells` differs from its count / n."""
    for cell, name in product(cells, kinds):
        outcome = cell.outcomes[name]
        if kinds[name] == "share" and outcome.mean and abs(outcome.mean - outcome.count / outcome.n) > 0.005:
            example = f"{name} is {outcome.count}/{outcome.n} and {formatting.format_points(outcome.mean)}%"
            yield f"A percentage is a mean over families, each with the same weight. So {example} in {cell.label}."
            return


def iter_study_notes(store: RunRepository, design: StudyDesigned) -> Iterator[str]:
    failed = Counter(
        role for name, role in design.roles.items() if role != "arm" and store.get_status(name) == "failed"
    )
    for role, count in failed.items():
        total = list(design.roles.values()).count(role)
        yield f"{count} of the {total} {'prefixes' if role == 'prefix' else 'donors'} of {design.name} failed."
    for extension in store.read_extensions(design.name):
        when = f"on {extension.extended_at[:10]}, when {extension.ended} had ended"
        caution = " If their results influenced that decision, the p-values are too small." if extension.ended else ""
        yield f"{design.name} was extended by {len(extension.plan)} runs {when}.{caution}"


def list_failed_dependencies(store: RunRepository, designs: Sequence[StudyDesigned]) -> list[Unscored]:
    """Return the prefixes and donors of `designs` that failed, each with its termination."""
    names = (name for design in designs for name, role in design.roles.items() if role != "arm")
    runs = (Run(store.open(), name) for name in sorted(names) if store.get_status(name) == "failed")
    return [Unscored(run.run_id, run.status, run.termination) for run in runs]


def _iter_group_notes(group: Group) -> Iterator[str]:
    scored = group.scored
    if repeats := len(scored) - len({run.text_hash for run in scored}):
        copies = [key for run in scored if (key := run.copy_key)]
        copy_count = len(copies) - len(set(copies))
        treatment = (
            f"{copy_count} of those are greedy or share a seed, so they count in shares but not as independent units."
            if copy_count
            else "They were sampled independently, so each counts."
        )
        yield f"in {repeats} of {len(scored)} runs the model's text is byte-identical to another's. {treatment}"
    if replays := sum(run.self_replay for run in group.runs):
        yield f"{replays} of {len(group.runs)} runs are self-replays, which are not controls."
    if unparsed := sum(run.termination == "unparsed_call" for run in scored):
        yield f"{unparsed} of {len(scored)} runs ended on a call that the server could not parse."
    unanswered = Counter(
        (outcome.name, cause)
        for run in scored
        for outcome in run.question_outcomes
        if outcome.name not in run.scores and not outcome.baseline_of
        if (cause := _describe_missing_score(run, outcome.name))
    )
    for (name, cause), count in unanswered.items():
        yield f"{count} of {len(scored)} runs have no score for {name}: {cause}."
    if group.blocked:
        yield f"{len(group.blocked)} of the planned runs did not start, because a prefix or donor failed."


def _describe_missing_score(run: ScoredRun, outcome: str) -> str | None:
    """Return the reason that `run` has no score for `outcome`, or None if it is a control arm that needs none."""
    injection = run.injection
    if not (injection and outcome in injection.log_odds):
        return "too few replies were valid answers, or there was no pair of records to show"
    if injection.scale and (injection.concept or injection.is_binary(outcome)):
        return "the report has no arm of the same prefix to compare their injection with"
    return None


def _iter_confound_notes(sample: Sample) -> Iterator[str]:
    """Yield a note on options that vary within or between cells, and so could be confounded with a factor."""
    runs, ignored = sample.runs, {*EXPECTED_TO_VARY, *sample.by}
    if not any(run.condition.get("scaffold_depth") == "request" for run in runs):
        ignored.add("bootstrap_thinking")
    names = [name for run in runs[:1] for name in (*run.condition, STUDY) if name not in ignored]
    options = [name for name in names if name != STUDY]
    distinct_runs = {
        (run.study, run.inapplicable_factors, *run.identities.items(), *map(run.condition.get, options)): run
        for run in runs
    }.values()
    if confounds := [name for name in names if len({run.get_identity(name) for run in distinct_runs} - {None}) > 1]:
        yield f"These runs also differ in {', '.join(confounds)}. Add that to --by, or choose runs by name or --study."
