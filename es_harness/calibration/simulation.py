"""Execute a study's design with a simulated subject, at increasing sample sizes."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from msgspec.structs import asdict, replace

from es_harness.analysis.measures.definitions import Measure
from es_harness.analysis.reporting.sample import Sample
from es_harness.analysis.selection import SelectedRuns
from es_harness.calibration.simulated_server import SimulatedPool
from es_harness.plugin import Subject
from es_harness.protocol.options import DEFAULTS
from es_harness.protocol.registry import Registry
from es_harness.protocol.study_events import Planned, StudyDesigned
from es_harness.runtime.interfaces import CancellationToken
from es_harness.runtime.runner import Runner
from es_harness.store.repository import RunRepository
from es_harness.study import execution, extension, planner
from es_harness.study.config import StudyFile
from replay.errors import Error, Refused

MAX_UNIT_COUNT = 24
THREAD_COUNT = 3
UNINHERITED_OPTIONS = ("seed", "donor", "wording", "edit", "drop", "plant", "inject", "chat_template")
"""The options that are not copied from an existing prefix: the seed, and those that name a run or a file."""


def build_simulated_design(
    study: StudyFile, directory: Path, store: RunRepository, registry: Registry
) -> StudyDesigned:
    """Plan `study` with MAX_UNIT_COUNT units. Only the options of existing prefixes are read from `store`.

    All cells of a unit get the same seed, so a subject that ignores a factor has the same results at all its levels.
    """
    if study.fork_at == "question" and isinstance(study.prefixes, list):
        raise Refused("the questions of existing runs cannot be simulated: calibrate the study that recorded them")
    existing = planner.load_existing_prefixes(study, store, None)
    inherited = asdict(existing[0].options).items() - asdict(DEFAULTS).items() if existing else ()
    excluded = {*study.factors, *UNINHERITED_OPTIONS}
    options = {name: value for name, value in sorted(inherited) if name not in excluded and value is not None}
    prefixes, repeats = (MAX_UNIT_COUNT, 1) if study.prefixes else (None, MAX_UNIT_COUNT)
    design = planner.build_new_design(
        replace(study, options=options | study.options, prefixes=prefixes, repeats=repeats),
        directory,
        store,
        None,
        registry,
    )
    units, roles = _get_unit_numbers(design), design.roles
    seeds = (planner.derive_seed(design.seed, roles[run.run_id], units[run.run_id]) for run in design.plan)
    plan = (replace(run, options=run.options | {"seed": seed}) for run, seed in zip(design.plan, seeds, strict=True))
    ordered_plan = tuple(sorted(plan, key=lambda run: units[run.run_id]))
    return replace(design, plan=ordered_plan, wordings=planner.load_wordings(study, directory, existing))


def _get_unit_numbers(design: StudyDesigned) -> dict[str, int]:
    """Map each run ID in `design` to its prefix number, or to its repeat number if the run is not a fork."""
    repeats = {run.run_id: run.repeat for run in design.plan}
    return {run.run_id: repeats[run.parent or run.run_id] for run in design.plan}


class Simulator:
    """Records `design` with one subject at a time, in concurrent sandboxes. Use it as a context manager."""

    def __init__(self, design: StudyDesigned, registry: Registry, measures: Sequence[Measure] = ()) -> None:
        self.design, self._registry, self._units = design, registry, _get_unit_numbers(design)
        # With any extra measure, scoring bypasses the score cache, which would outlive the temporary store.
        self._measures = measures or [Measure(lambda _: (), "simulated")]
        self._resources, self._cancellation = ExitStack(), CancellationToken()

    def __enter__(self) -> Self:
        self._directory = Path(self._resources.enter_context(TemporaryDirectory(prefix="calibration-")))
        self._pool = self._resources.enter_context(SimulatedPool([self._directory]))
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def iter_samples(self, subject: Subject, unit_counts: Iterable[int]) -> Iterator[tuple[int, Sample]]:
        """Run the design with `subject` in a new store. Yield (unit count, scored runs) for each of `unit_counts`."""
        self._pool.subject = subject
        store = RunRepository(self._directory / subject.name / "runs.sqlite")
        self._resources.callback(store.close)
        extension.register_design(store, self.design)
        runner, plan = Runner(store, self._pool, self._registry, self._cancellation), self.design.plan
        for unit_count in unit_counts:
            arms = [run for run in plan if run.cell is not None and self._units[run.run_id] <= unit_count]
            self._record_runs(runner, arms)
            yield unit_count, SelectedRuns(store, (), [self.design.name]).build_sample(measures=self._measures)

    def _record_runs(self, runner: Runner, runs: list[Planned]) -> None:
        """Execute each of `runs` that has not ended. Their prefixes and donors are executed first."""
        if dependencies := {name for run in runs for name in run.dependencies}:
            self._record_runs(runner, [run for run in self.design.plan if run.run_id in dependencies])

        def record_run(planned: Planned) -> None:
            run = execution.execute_planned_run(runner, self.design, planned, {})
            if runner.store.get_status(run.run_id) != "completed":
                raise Error(f"the simulated run {run.run_id} ended as {execution.format_ending(run)}")

        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            try:
                list(
                    executor.map(record_run, [run for run in runs if not execution.has_ended(runner.store, run.run_id)])
                )
            except BaseException:
                self._cancellation.cancel()
                raise
