"""Determines which factors of a study affect its prefixes, and validates the forks of those prefixes."""

from collections.abc import Sequence

from es_harness.protocol.applicability import get_consumed_options, get_locked_option_changes
from es_harness.protocol.events import Boundary, RunOpened
from es_harness.protocol.exchange import PhaseRole
from es_harness.protocol.injection import INJECTION_OPTIONS
from es_harness.protocol.options import OPTION_FIELDS, Options, split_list_option
from es_harness.protocol.registry import Registry
from es_harness.runtime import run_factory
from es_harness.runtime.input_files import FileReader
from es_harness.runtime.turn_selection import index_turns, parse_selector
from es_harness.store.repository import RunRepository
from es_harness.store.run import Run
from es_harness.study.cells import Cell
from es_harness.study.config import Settings, StudyFile
from replay.errors import Refused

ARM_ONLY_OPTIONS = (
    "signals",
    "shared_server",
    "ask",
    "edit",
    "drop",
    "free_turns",
    "question_tokens",
    "question_thinking",
    "constrain_answers",
    *INJECTION_OPTIONS,
    "concepts",
    "question_injection",
)
"""The options that only arms receive. Prefixes and donors are complete live runs, with continuation records."""
QUESTION_PREFIX_OPTIONS = ("free_turns", "ask", "concepts")
"""The options among ARM_ONLY_OPTIONS that a prefix needs if it is forked at its questions."""
CONTROL_SOURCE_OPTIONS = ("donor", "donor_match", "decoy_url")
"""Options that a run with live signals and no questions does not read."""
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repeat_penalty")


def get_supporting_settings(study: StudyFile, cell: Cell) -> Settings:
    """Return the settings of a prefix or a donor that `study` records for `cell`."""
    settings = {name: value for name, value in cell.settings.items() if name not in ARM_ONLY_OPTIONS}
    if settings.get("budget_feedback") == "yoked":
        settings["budget_feedback"] = "authentic"
    if study.fork_at == "question" and isinstance(study.prefixes, int):
        settings |= {name: cell.settings[name] for name in QUESTION_PREFIX_OPTIONS if name in cell.settings}
        settings["ask"] = cell.resolved[0].questions[0]  # Only a run with a question has that fork point.
    return settings


def get_prefix_factors(study: StudyFile, cells: list[Cell], registry: Registry) -> list[str]:
    """Return the factors that affect the prefix. Each of their levels needs separate prefixes."""
    if not (start := study.fork_boundary):
        return []
    locked, prefix_options = set[str](), set[str]()
    for cell in cells:
        for first, options in zip(cells[0].resolved, cell.resolved, strict=True):
            locked |= get_locked_option_changes(registry, first, options, start)
            locked |= get_locked_option_changes(registry, options, first, start)
            prefix_options |= _get_prefix_options(options, start, registry)
    if conflicts := [name for name in study.share_prefixes if name in locked]:
        raise Refused(f"`factors.{conflicts[0]}` has no effect after the fork: remove it from `share_prefixes`")
    prefix_options |= locked - {*CONTROL_SOURCE_OPTIONS}
    names = [name for name in study.factors if name not in study.share_prefixes]
    # Before an existing prefix's fork point, a derived option has taken effect and is not derived again.
    derived = [] if isinstance(study.prefixes, list) else sorted(prefix_options - study.factors.keys())
    return [name for name in names if name in prefix_options or _has_effect_on_options(cells, name, derived)]


def _get_prefix_options(options: Options, start: Boundary, registry: Registry) -> set[str]:
    """Return the options that can affect a run before `start`. That includes each option that no phase declares."""
    has_bootstrap = options.scaffold_depth == "request" and registry.get_phase(start.stage).role != PhaseRole.HANDOFF
    declared = {use.name for phase in registry.phases.values() for use in phase.list_used_settings(options)}
    names = OPTION_FIELDS.keys() - declared | {"plant"}
    if has_bootstrap:  # The observing reads precede the bootstrap.
        names.add("observe")
        start = Boundary(start.stage, start.step, observed=options.observe)
    elif not (options.guided or options.scaffolded or start.stage == "question"):  # The prefix makes no request.
        names -= {*SAMPLING_OPTIONS}
    return (names | get_consumed_options(registry, options, start)) - {*ARM_ONLY_OPTIONS, *CONTROL_SOURCE_OPTIONS}


def _has_effect_on_options(cells: list[Cell], factor: str, names: Sequence[str]) -> bool:
    """Return whether two cells that differ only in `factor` have different values for one of the options `names`."""
    values_by_levels: dict[tuple[object, ...], list[object]] = {}
    for cell in cells:
        other_levels = tuple(level for name, level in cell.levels.items() if name != factor)
        values = [getattr(cell.resolved[0], name) for name in names]
        if values_by_levels.setdefault(other_levels, values) != values:
            return True
    return False


def check_new_prefixes(study: StudyFile, cells: list[Cell], registry: Registry) -> None:
    """Validate the turn selectors and planted files of `cells` for a study that records its own prefixes.

    Raise Refused if a selector is a position or is out of range, or if a fork would have to remove a planted file.
    """
    for selector in _get_selectors(study):
        if selector.isdecimal():
            raise Refused(
                f"position {selector} may be a different turn in each prefix that the study records:"
                " select the turn as PHASE:STEP:ROLE, such as practice:last:reply"
            )
        parse_selector(selector, registry)
    for cell in cells:
        options = cell.resolved[0]
        for item in (*split_list_option(options.edit), *split_list_option(options.drop)):
            _check_selector_in_range(item.partition("=")[0], options, study, registry)
    if "plant" in study.share_prefixes and "" in study.factors["plant"][1:]:
        raise Refused('a fork cannot remove a file planted in its shared prefix: list "" first in `factors.plant`')


def _check_selector_in_range(selector: str, options: Options, study: StudyFile, registry: Registry) -> None:
    """Refuse `selector` if no prefix with `options` can have that turn before the fork point of `study`."""
    assert study.fork_boundary
    name, step, _ = parse_selector(selector, registry)
    phase, fork_stage = registry.get_phase(name), registry.get_phase(study.fork_boundary.stage)
    if phase.is_stage:
        is_after_fork = registry.stages.index(phase) >= registry.stages.index(fork_stage)
    else:  # The observing reads follow the handoff.
        is_observing = phase.has_started(Boundary(fork_stage.name, 0, observed=True))
        is_after_fork = phase.role == PhaseRole.FOLLOW_UP or (is_observing and fork_stage.role == PhaseRole.HANDOFF)
    reply_count = 0 if is_after_fork else phase.count_max_replies(options)
    if reply_count is not None and reply_count < (1 if step == "last" else int(step)):
        raise Refused(
            f"{selector!r} selects no turn: before `fork_at` = {study.fork_at}, the phase {name} has at most"
            f" {reply_count} replies in the study's prefixes. Select another turn, or change that phase's options"
        )


def check_existing_prefixes(
    study: StudyFile,
    store: RunRepository,
    cells: list[Cell],
    prefixes: Sequence[RunOpened],
    registry: Registry,
    read_file: FileReader,
) -> None:
    """Validate the fork of each run in `prefixes` for each cell, without storing it."""
    if factors := get_prefix_factors(study, cells, registry):
        hint = "set `prefixes` to a number, or add the factor to `share_prefixes`"
        raise Refused(f"`factors.{factors[0]}` affects the prefix, but `prefixes` lists existing runs: {hint}")
    for parent in prefixes:
        for cell in cells:
            donor_dependent = ("signals", "ask", "budget_feedback") if cell.needs_donor else ()
            given = {name: value for name, value in cell.settings.items() if name not in donor_dependent}
            try:
                run_factory.build_fork_opening(
                    store,
                    parent.run_id,
                    str(study.fork_at),
                    None,
                    given,
                    cell.wording,
                    registry,
                    strict=False,
                    read_file=read_file,
                )
            except Refused as error:
                raise Refused(f"forking {parent.run_id}: {error}") from None
    if positions := [int(selector) for selector in _get_selectors(study) if selector.isdecimal()]:
        _check_positions(store, prefixes, positions)


def _check_positions(store: RunRepository, prefixes: Sequence[RunOpened], positions: Sequence[int]) -> None:
    """Refuse a position whose turn has a different phase, step or role in two of `prefixes`."""
    first_uses: dict[int, tuple[str, str]] = {}
    for prefix in prefixes:
        selectors = {turn.position: name for name, turn in index_turns(Run(store.open(), prefix.run_id).state).items()}
        for position in positions:
            selector = selectors.get(position, "a hidden turn")
            first_selector, first_id = first_uses.setdefault(position, (selector, prefix.run_id))
            if selector != first_selector:
                raise Refused(
                    f"position {position} is {first_selector} in {first_id} but {selector} in {prefix.run_id}:"
                    " select the turn as PHASE:STEP:ROLE"
                )


def _get_selectors(study: StudyFile) -> list[str]:
    return [
        item.partition("=")[0] for option in ("edit", "drop", "inject_turns") for item in study.get_list_items(option)
    ]
