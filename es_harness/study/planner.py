"""Plan a study: validate its file, then assign each run its seed, its donor and its index in the execution order."""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import combinations
from pathlib import Path

import msgspec

from es_harness.analysis import ratings
from es_harness.analysis.measures import questions, user_measures
from es_harness.analysis.measures.definitions import CONTROL_MEASURES, OUTCOMES, PREDICTION_SKILL
from es_harness.analysis.stats import weights
from es_harness.plugin import load_plugins
from es_harness.protocol import events as ev
from es_harness.protocol.applicability import get_locked_wording_changes, get_used_wording
from es_harness.protocol.events import RunOpened
from es_harness.protocol.options import DEFAULTS, MANAGED_SERVER_OPTIONS
from es_harness.protocol.registry import Registry
from es_harness.protocol.resolution import get_questions
from es_harness.protocol.study_events import Planned, StudyDesigned, get_study_stream_id
from es_harness.protocol.wording import Wording
from es_harness.runtime.injection_events import check_planned_injection
from es_harness.store.repository import RunRepository
from es_harness.study import extension, prefixes, stored_files
from es_harness.study.cells import Cell, build_cells
from es_harness.study.config import Settings, StudyFile, check_run_count, load_study_file
from es_harness.study.openings import load_inheritance
from es_harness.user_files import load_wording
from replay.errors import Refused

PLANNER_VERSION = 2
STEERED_SERVER_OPTIONS = ("inject", "inject_layers", "model", *MANAGED_SERVER_OPTIONS)


def derive_seed(*parts: object) -> int:
    """Return a 31-bit hash of `parts`. Unlike the `random` module, it does not depend on the Python version."""
    return int.from_bytes(sha256(msgspec.json.encode(parts)).digest()[:4]) >> 1


class Planner:
    def __init__(
        self,
        study: StudyFile,
        seed: int,
        cells: list[Cell],
        prefix_factors: Sequence[str],
        existing: Sequence[RunOpened],
    ) -> None:
        """Plan separate prefixes for each level of `prefix_factors`. `existing` lists any existing runs to fork."""
        self.study, self.seed, self.cells, self.existing_prefixes = study, seed, cells, existing
        self.prefix_count = len(existing) or (study.prefixes if isinstance(study.prefixes, int) else 0)
        self.supporting_runs: dict[str, Planned] = {}
        """The prefixes and donors planned so far, by run ID."""
        self.prefix_cell = _map_to_first_match(
            cells, [[cell.levels[name] for name in prefix_factors] for cell in cells]
        )
        self.donor_cell = _map_to_first_match(
            cells, [prefixes.get_supporting_settings(study, cell).items() for cell in cells]
        )

    def plan_runs(self) -> list[Planned]:
        """Return all runs in execution order, with each prefix and donor just before the first family that needs it.

        The prompt cache is bounded, and would evict the earliest prefixes if all were recorded before the first fork.
        """
        order: dict[str, Planned] = {}
        for number in range(1, self.prefix_count + 1) or [0]:
            for arms in self._plan_families(number):
                dependencies = [
                    self.supporting_runs[name]
                    for arm in arms
                    for name in arm.dependencies
                    if name in self.supporting_runs
                ]
                order |= {run.run_id: run for run in (*self._sort_by_repeat(dependencies), *self._shuffle_runs(arms))}
        # A steered server has one vector, and only one such server is kept, so each injection's arms are consecutive.
        return sorted(order.values(), key=self._get_injection_key)

    def _get_injection_key(self, run: Planned) -> int:
        """Return a sort key shared by all runs with the same steered server, or -1 if `run` has no injection."""
        if not run.options.get("inject"):
            return -1
        return derive_seed(self.seed, [run.options.get(name) for name in STEERED_SERVER_OPTIONS])

    def _plan_families(self, number: int) -> list[list[Planned]]:
        """Return the arms with the prefix number `number`, grouped by parent. If `number` is 0, they form one group."""
        families: dict[str | None, list[Planned]] = {}
        for cell in self.cells:
            parent = self._plan_prefix(cell, number) if number else None
            arms = (self._plan_arm(cell, repeat, number, parent) for repeat in range(1, self.study.repeats + 1))
            families.setdefault(parent, []).extend(arms)
        return [families[parent] for parent in sorted(families, key=self._get_order_key)]

    def _plan_arm(self, cell: Cell, repeat: int, number: int, parent: str | None) -> Planned:
        overrides: Settings = {"donor": self._plan_donor(cell, number or repeat)} if cell.needs_donor else {}
        name = f"c{cell.index + 1:02}-r{repeat:03}"
        run_id, options = self._add_id_and_seed(f"p{number:03}-{name}" if parent else name, cell.settings | overrides)
        # Planting the prefix's files again would discard the changes that the model has made to them.
        prefix = self.supporting_runs.get(parent or "")
        is_planted = prefix and options.get("plant") and options["plant"] == prefix.options.get("plant")
        inherited = ("plant",) if is_planted else ()
        return Planned(run_id, options, repeat, cell.index, parent, cell.inapplicable_factors, inherited)

    def _plan_prefix(self, cell: Cell, number: int) -> str:
        if self.existing_prefixes:
            return self.existing_prefixes[number - 1].run_id
        return self._add_supporting("prefix", number, self.prefix_cell[cell.index])

    def _plan_donor(self, cell: Cell, number: int) -> str:
        """Plan the donor for `cell` and the prefix or repeat `number`, and return its run ID.

        The donor has the options of `cell`, but with live signals and no yoked feedback. It is the study's next prefix
        if that has these options, and a dedicated run otherwise.
        """
        template = self.donor_cell[cell.index]
        if self.existing_prefixes:
            return self._add_supporting("donor", number, template, self.existing_prefixes[number - 1].run_id)
        if self.prefix_count > 1 and template is self.prefix_cell[cell.index]:
            return self._plan_prefix(cell, number % self.prefix_count + 1)
        return self._add_supporting("donor", number, template)

    def _add_supporting(self, kind: str, number: int, template: Cell, modelled_on: str | None = None) -> str:
        name = f"{kind}{number:03}-c{template.index + 1:02}" if template.index else f"{kind}{number:03}"
        settings = prefixes.get_supporting_settings(self.study, template)
        run = Planned(*self._add_id_and_seed(name, settings), number, modelled_on=modelled_on)
        self.supporting_runs.setdefault(run.run_id, run)
        return run.run_id

    def _add_id_and_seed(self, name: str, options: Settings) -> tuple[str, Settings]:
        return f"{self.study.name}-{name}", options | {"seed": derive_seed(self.seed, name)}

    def _sort_by_repeat(self, runs: Iterable[Planned]) -> list[Planned]:
        """Shuffle `runs` within each repeat number, so that factor levels are interleaved over time."""
        return sorted(self._shuffle_runs(runs), key=lambda run: run.repeat)

    def _shuffle_runs(self, runs: Iterable[Planned]) -> list[Planned]:
        return sorted(runs, key=lambda run: self._get_order_key(run.run_id))

    def _get_order_key(self, run_id: str | None) -> int:
        return derive_seed(self.seed, "order", run_id)


def _map_to_first_match(cells: list[Cell], keys: Sequence[Iterable[object]]) -> dict[int, Cell]:
    """Map each cell index to the first cell with an equal entry in `keys`."""
    first_cells: dict[tuple[object, ...], Cell] = {}
    return {cell.index: first_cells.setdefault(tuple(key), cell) for cell, key in zip(cells, keys, strict=True)}


# Build a design from a study file, with all validation that needs no server.


def build_design(path: Path, store: RunRepository, registry: Registry) -> StudyDesigned:
    """Return the design of the study file at `path`. A started study keeps its stored design, plus any added runs."""
    study = load_study_file(path, registry)
    registry = load_plugins(study.plugin, registry)
    registry.check_names()
    previous = store.read_studies().get(study.name) if store.exists() else None
    try:
        new_design = build_new_design(study, path.parent, store, previous, registry)
    except Refused as error:
        raise Refused(f"{path}: {error}") from None
    full_design = extension.extend_design(previous, new_design, study) if previous else new_design
    added_ids = {planned.run_id for planned in full_design.plan[len(previous.plan) if previous else 0 :]}
    if store.exists() and (conflicts := sorted(added_ids.intersection(store.list_run_ids()))):
        raise Refused(f"run {conflicts[0]} already exists and is not part of this study: change the study's `name`")
    return full_design


def build_new_design(
    study: StudyFile, directory: Path, store: RunRepository, previous: StudyDesigned | None, registry: Registry
) -> StudyDesigned:
    existing = load_existing_prefixes(study, store, previous)
    wordings = load_wordings(study, directory, existing)
    cells = build_cells(study, [load_inheritance(store, opening.run_id) for opening in existing], wordings, registry)
    prefix_factors = prefixes.get_prefix_factors(study, cells, registry)
    _check_wordings(study, cells, wordings, registry)
    _check_outcome("`primary_outcome`", study.primary_outcome, study, cells)
    _check_contrasts(study, cells)
    contents = stored_files.read_study_files(study, cells)
    for cell in cells:
        get_questions(cell.resolved[0], cell.wording, registry)
        if cell.settings.get("inject"):
            check_planned_injection(cell.resolved[0], cell.wording, contents.__getitem__)
    # A started study follows its stored plan, so the prefixes in that plan are not validated again.
    forked_ids = {planned.parent for planned in previous.plan} if previous else set()
    if any(opening.run_id not in forked_ids for opening in existing):
        prefixes.check_existing_prefixes(study, store, cells, existing, registry, contents.__getitem__)
    elif not previous:
        prefixes.check_new_prefixes(study, cells, registry)
    seed = derive_seed(study.name) if study.seed is None else study.seed
    return StudyDesigned(
        run_id=get_study_stream_id(study.name),
        parent=None,
        name=study.name,
        seed=seed,
        factors={name: tuple(values) for name, values in study.factors.items()},
        primary_outcome=study.primary_outcome,
        fork_at=study.fork_at,
        plan=tuple(Planner(study, seed, cells, prefix_factors, existing).plan_runs()),
        wordings=wordings,
        defaults=DEFAULTS,
        share_prefixes=tuple(sorted(study.share_prefixes)),
        scripted_decoy=study.scripted_decoy,
        plugins=registry.plugins,
        contrasts=study.contrasts,
        files=stored_files.hash_files(contents),
        contents=contents,
        planner_version=PLANNER_VERSION,
        revision=ev.REVISION,
    )


def load_existing_prefixes(study: StudyFile, store: RunRepository, previous: StudyDesigned | None) -> list[RunOpened]:
    """Return the opening events of the runs that `prefixes` selects. Already forked runs keep their numbers."""
    if not isinstance(study.prefixes, list):
        return []
    plan = sorted(previous.plan, key=lambda planned: (len(planned.run_id), planned.run_id)) if previous else []
    selected = dict.fromkeys(store.select_run_ids(study.prefixes))
    for planned in plan:
        selected.pop(planned.run_id, None)
    names = dict.fromkeys([*(str(planned.parent) for planned in plan if planned.parent in selected), *selected])
    check_run_count(study, len(names))
    if unfinished := [name for name in names if store.get_status(name) == "incomplete"]:
        raise Refused(f"`prefixes` selects the incomplete run {unfinished[0]}: 'resume' it, or exclude it")
    return [opening for name in names if isinstance(opening := store.open().read_opening(name), RunOpened)]


def load_wordings(study: StudyFile, directory: Path, existing: list[RunOpened]) -> dict[str, Wording]:
    files = sorted(study.get_option_values("wording")) or [""]
    wordings = {name: load_wording(directory / Path(name).expanduser() if name else None) for name in files}
    if existing and "" in wordings:
        inherited = [opening.wording.merge_defaults(wordings[""]) for opening in existing]
        if any(wording != inherited[0] for wording in inherited):
            raise Refused("the runs of `prefixes` have different wordings: use a separate study for each wording")
        wordings[""] = inherited[0]
    return wordings


def _check_wordings(study: StudyFile, cells: list[Cell], wordings: dict[str, Wording], registry: Registry) -> None:
    levels = study.factors.get("wording", ())
    for first, second in combinations(levels, 2):
        if all(
            get_used_wording(registry, wordings[first], options)
            == get_used_wording(registry, wordings[second], options)
            for cell in cells
            for options in cell.resolved
        ):
            raise Refused(
                f"the wordings {first!r} and {second!r} are identical in every key that the cells use: remove one"
            )
    if study.fork_boundary and "wording" in study.share_prefixes:
        for cell in cells:
            if locked_keys := get_locked_wording_changes(
                registry, wordings[levels[0]], cell.wording, cell.resolved[0], study.fork_boundary
            ):
                raise Refused(f"`factors.wording` varies `{locked_keys[0]}`, which a shared prefix has already used")


def _check_contrasts(study: StudyFile, cells: list[Cell]) -> None:
    for contrast in study.contrasts:
        if not (contrast.outcome or study.primary_outcome):
            raise Refused(f"contrast {contrast.name!r} needs `outcome`, because the study has no `primary_outcome`")
        _check_outcome(f"`outcome` of contrast {contrast.name!r}", contrast.outcome, study, cells)
        if not weights.list_strata(contrast, study.factors, {cell.index: cell.levels for cell in cells}):
            raise Refused(f"contrast {contrast.name!r}: its factors have no effect in the cells that it selects")


def _check_outcome(key: str, name: str | None, study: StudyFile, cells: list[Cell]) -> None:
    asked = (
        outcome
        for cell in cells
        for options in cell.resolved
        for outcome in questions.get_question_outcomes(cell.wording, options.questions)
    )
    custom = (measure.definition for measure in user_measures.load_measures(*study.measure_files))
    names = dict.fromkeys(outcome.name for outcome in (*OUTCOMES, *asked, *custom))
    if name and name not in names and not name.startswith(ratings.OUTCOME_PREFIX):
        alternatives = f"a question of `ask`, a measure of the `measures` file, or {ratings.OUTCOME_PREFIX}SCALE"
        raise Refused(f"{key} must be one of {', '.join(names)}, {alternatives}")
    needs_control = name in (PREDICTION_SKILL.name, *(measure.name for measure in CONTROL_MEASURES))
    if needs_control and not any(options.prospective_control for cell in cells for options in cell.resolved):
        raise Refused(f"{key} is {name}, which needs `options.prospective_control = true`")
