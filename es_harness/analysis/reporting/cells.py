"""Summary statistics for each condition."""

from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest
from statistics import fmean

from msgspec.structs import replace

from es_harness.analysis.measures.definitions import OutcomeDefinition
from es_harness.analysis.measures.depth import DEPTH_RECORD, DEPTH_SELF_COUPLED
from es_harness.analysis.reporting import formatting
from es_harness.analysis.reporting.results import (
    ALPHA,
    BoutDepth,
    Cell,
    Interval,
    Kind,
    Observed,
    Outcome,
    Unscored,
)
from es_harness.analysis.reporting.sample import Group, Sample
from es_harness.analysis.reporting.validity import Validity
from es_harness.analysis.scoring import Depths, ScoredRun
from es_harness.analysis.stats import estimation, intervals, significance, units
from es_harness.analysis.stats.units import Unit


def summarize_cells(sample: Sample, kinds: dict[str, Kind], validity: Validity) -> list[Cell]:
    """Return a Cell of summary statistics for each group of `sample`.

    `kinds` maps the name of each outcome that has data to its kind. Any other outcome gets an empty summary.
    """
    cells = [_summarize_group(group, sample.outcomes, kinds) for group in sample.groups]
    for outcome in sample.outcomes:
        if outcome.chance is not None:
            _test_against_chance(outcome, outcome.chance, sample, cells, validity)
    for name, baseline in sample.baselines.items():
        for cell in cells:
            if name in cell.outcomes and cell.outcomes[baseline].n:
                cell.outcomes[name] = replace(cell.outcomes[name], baseline_text=cell.outcomes[baseline].text)
    return cells


def _summarize_group(group: Group, outcomes: list[OutcomeDefinition], kinds: dict[str, Kind]) -> Cell:
    status_counts, scored = Counter(run.status for run in group.runs), group.scored
    # Forks inherit their prefix's practice, so count it once per prefix.
    practice_runs = {run.prefix: run for run in reversed(scored)}.values()
    return Cell(
        condition=group.condition,
        label=group.label,
        short_label=formatting.format_short_label(group.condition),
        runs=len(group.runs),
        planned=len(group.runs) + group.not_started,
        scored=len(scored),
        failed=status_counts["failed"],
        incomplete=status_counts["incomplete"],
        not_started=group.not_started,
        blocked=len(group.blocked),
        identical_repeats=len(scored) - len({run.text_hash for run in scored}),
        outcomes={
            name: _summarize_outcome(group, name, kinds[name]) if name in kinds else Outcome(0, 0)
            for name in (outcome.name for outcome in outcomes)
        },
        bouts=_summarize_bouts((run, run.depths) for run in scored),
        practice_bouts=_summarize_bouts((run, run.practice_depths) for run in practice_runs),
        run_ids=[run.run_id for run in group.runs],
        unscored=[Unscored(run.run_id, run.status, run.termination) for run in group.runs if run.status != "completed"],
    )


def _summarize_outcome(group: Group, name: str, kind: Kind) -> Outcome:
    runs = [run for run in group.scored if name in run.scores]
    unscored = {run.run_id: positions for run in group.scored if (positions := _list_unscored_answers(run, name))}
    if not runs:
        return Outcome(0, 0, unscored_answers=unscored)
    count, n = sum(run.scores[name].count for run in runs), sum(run.scores[name].n for run in runs)
    mean, interval, unit_count = estimation.estimate_mean(group.get_units(name), kind)
    outcome = Outcome(
        count=count,
        n=n,
        mean=mean,
        interval=interval,
        units=unit_count,
        text=formatting.format_mean(n, mean, interval),
        runs=tuple(_summarize_score(run, name, kind) for run in runs),
        unscored_answers=unscored,
    )
    if kind != "share":
        return outcome
    assert interval
    bounds = _compute_missing_run_bounds(group, name)
    text = formatting.format_share(count, n, mean, interval)
    return replace(outcome, text=text, bounds=bounds, bounds_text=formatting.format_bounds(bounds) if bounds else "")


def _list_unscored_answers(run: ScoredRun, name: str) -> list[int]:
    scored = run.scores[name].positions if name in run.scores else ()
    return [
        position for position, value in run.examined.get(name, {}).items() if value is None and position not in scored
    ]


def _summarize_score(run: ScoredRun, name: str, kind: Kind) -> Observed:
    score = run.scores[name]
    turns = {position: value for position, value in run.examined.get(name, {}).items() if value is not None}
    text = f"{score.count}/{score.n}" if kind == "share" else formatting.format_number(score.mean)
    return Observed(run.run_id, score.mean, text, score.positions, score.values, turns)


def _compute_missing_run_bounds(group: Group, name: str) -> Interval | None:
    """Return the lower and upper bound of the share `name` in `group`, or None if no run is missing.

    The lower bound counts every missing run as 0, and the upper bound counts it as 1.
    These bounds hold even if runs are not missing at random.
    """
    missing = [run.family for run in group.runs if run.status != "completed"] + group.blocked
    if not missing:
        return None
    low, high = ([*group.get_units(name), *(Unit(value, family, "") for family in missing)] for value in (0, 1))
    return units.compute_family_mean(low), units.compute_family_mean(high)


def _test_against_chance(
    definition: OutcomeDefinition, chance: float, sample: Sample, cells: list[Cell], validity: Validity
) -> None:
    name = definition.name
    tested = [(cell, group) for cell, group in zip(cells, sample.groups, strict=True) if group.get_units(name)]
    p_values = [
        1.0
        if definition.is_lower_bound and (cell.outcomes[name].mean or 0) < chance
        else estimation.compute_chance_p_value(chance, group.get_units(name))
        for cell, group in tested
    ]
    for (cell, group), p, adjusted in zip(tested, p_values, significance.adjust_p_values(p_values), strict=True):
        text = f"against {chance:g}, p = {formatting.format_p_value(p)}, adjusted {formatting.format_p_value(adjusted)}"
        outcomes = (cell.outcomes.get(key, Outcome(0, 0)) for key in (name, sample.baselines.get(name, "")))
        effect, baseline_effect = (0 if outcome.mean is None else outcome.mean - chance for outcome in outcomes)
        caveats = list(validity.iter_caveats(name, [group], effect, baseline_effect, is_null=adjusted >= ALPHA))
        cell.outcomes[name] = replace(cell.outcomes[name], p=p, p_adjusted=adjusted, chance_text=text, caveats=caveats)


def _summarize_bouts(runs: Iterable[tuple[ScoredRun, Depths]]) -> list[BoutDepth]:
    rows = ([(run, position, levels) for position, levels in depths] for run, depths in runs)
    return [_summarize_bout(number, list(filter(None, column))) for number, column in enumerate(zip_longest(*rows), 1)]


def _summarize_bout(number: int, replies: list[tuple[ScoredRun, int, tuple[int, ...]]]) -> BoutDepth:
    """Summarize `replies`, each of which is a run, the position of its reply, and the depths of its commands."""
    levels = [level for _, _, run_levels in replies for level in run_levels]
    coupled = sum(level >= DEPTH_SELF_COUPLED for level in levels)
    mean, interval, unit_count, text = None, None, 0, "-"
    if levels:  # Depth is bounded, so it is scaled to a probability, whose interval stays within its range.
        scaled = [
            Unit(fmean(depths) / DEPTH_RECORD, run.family, run.prefix, run.copy_key)
            for run, _, depths in replies
            if depths
        ]
        center, limits, unit_count = estimation.estimate_mean(scaled, "probability")
        low, high = limits or intervals.compute_share_interval(center, unit_count)
        mean, interval = DEPTH_RECORD * center, (DEPTH_RECORD * low, DEPTH_RECORD * high)
        text = f"{coupled}/{len(levels)}, depth {mean:.1f} [{interval[0]:.1f}, {interval[1]:.1f}]"
    turns, turn_depths = [(run.run_id, position) for run, position, _ in replies], [depths for _, _, depths in replies]
    return BoutDepth(number, len(replies), len(levels), coupled, mean, interval, unit_count, text, turns, turn_depths)
