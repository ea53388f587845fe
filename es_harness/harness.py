"""The Python API. The command line is a thin layer over it.

Imports are local to each method, so that listing runs does not load an HTTP client or SciPy.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, get_args

from es_harness.protocol.options import OptionValue
from es_harness.store.repository import Listing, RunIdentifier, RunRepository, RunSelection
from replay.errors import Refused

if TYPE_CHECKING:
    from pandas import DataFrame

    from es_harness.analysis.audit import Finding
    from es_harness.analysis.measures.definitions import Measure
    from es_harness.analysis.reporting.results import Report
    from es_harness.calibration.calibrator import Calibration
    from es_harness.doctor import Check
    from es_harness.importers.ratings.rating_import import RatingsImportResult
    from es_harness.importers.run_import import ImportResult
    from es_harness.projections.comparison import Comparison
    from es_harness.protocol.registry import Registry
    from es_harness.protocol.study_events import StudyDesigned
    from es_harness.runtime.interfaces import CancellationToken
    from es_harness.runtime.runner import Runner
    from es_harness.store.run import Run
    from es_harness.store.verification import ReplayResult, VerificationResult
    from es_harness.study.extraction import ExtractedStudy
    from es_harness.study.power import Power
    from es_harness.study.progress import ProgressCallback, StudyStatus
    from es_harness.viewer.server import Viewer
    from replay.loop import EventCallback

Format = Literal["artifact", "csv", "parquet", "eval", "html"]
Names = str | Sequence[str]
"""A list of names, or one comma-separated string."""


def _split_names(names: Names | None) -> list[str]:
    texts = [names] if isinstance(names, str) else names or ()
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


class Harness:
    """The API for recording, forking and analysing the runs in one store.

    A parameter that names a run also accepts a `Run` or a unique prefix of the run ID.
    """

    def __init__(self, store: str | Path | None = None, *, plugins: str | Path | Sequence[str | Path] = ()) -> None:
        """Create a harness for `store`, a SQLite file or a PostgreSQL URL.

        `store` defaults to $ES_HARNESS_STORE, or to runs.sqlite if that variable is not set.
        `plugins` are Python files that add tools, phases and signal sources to every new run and fork.
        """
        self.store = RunRepository(store)
        paths = [plugins] if isinstance(plugins, str | Path) else plugins
        self._plugin_paths = [Path(path).expanduser().absolute() for path in paths]

    @cached_property
    def registry(self) -> "Registry":
        from es_harness.plugin import load_plugins

        return load_plugins(self._plugin_paths)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.store.close()

    @contextmanager
    def _open_runner(
        self, watch: "EventCallback | None", cancellation: "CancellationToken | None"
    ) -> Iterator["Runner"]:
        from es_harness.runtime.interfaces import CancellationToken
        from es_harness.runtime.runner import Runner
        from es_harness.runtime.server_pool import ServerPool

        with ServerPool.from_store(self.store) as pool:
            yield Runner(
                self.store, pool, self.registry, cancellation or CancellationToken(), watch or (lambda _: None)
            )

    def run(
        self,
        run_id: str | None = None,
        *,
        watch: "EventCallback | None" = None,
        cancellation: "CancellationToken | None" = None,
        **options: OptionValue,
    ) -> "Run":
        """Record a run with `options` and return it, even if its `status` is failed. `watch` receives each event."""
        with self._open_runner(watch, cancellation) as runner:
            return runner.start_run(run_id, options)

    def fork(
        self,
        run: RunIdentifier,
        at: str | int = "handoff",
        run_id: str | None = None,
        *,
        watch: "EventCallback | None" = None,
        cancellation: "CancellationToken | None" = None,
        **options: OptionValue,
    ) -> "Run":
        """Record a fork of `run` from the position or stage `at`. Options not in `options` are inherited from `run`."""
        with self._open_runner(watch, cancellation) as runner:
            return runner.fork_run(run, at, run_id, options)

    def branch(
        self, run: RunIdentifier, at: str | int = "handoff", run_id: str | None = None, **options: OptionValue
    ) -> "Run":
        """Create a fork of `run` at `at` without executing it. Call `resume`, on any machine, to execute the fork."""
        from es_harness.runtime import run_factory
        from es_harness.store.prefix_cache import CachedRun

        opening = run_factory.build_fork_opening(self.store, run, at, run_id, options, registry=self.registry)
        run_factory.write_stream(self.store.open(), opening)
        assert opening.parent
        return CachedRun(self.store.open(), opening.parent, opening.run_id)

    def resume(
        self,
        run: RunIdentifier,
        *,
        watch: "EventCallback | None" = None,
        cancellation: "CancellationToken | None" = None,
        **deployment_options: OptionValue,
    ) -> "Run":
        """Continue `run` after a crash, an interruption or a failure. Only deployment options may change."""
        with self._open_runner(watch, cancellation) as runner:
            return runner.resume_run(self.store.resolve_run_id(run), deployment_options)

    def ls(self) -> list[Listing]:
        """List every run, oldest first."""
        return self.store.list_runs()

    def get(self, run: RunIdentifier) -> "Run":
        from es_harness.store.run import Run

        return Run(self.store.open(), self.store.resolve_run_id(run))

    def replay(self, run: RunIdentifier) -> "ReplayResult":
        """Recompute every decision of `run` offline, and compare the decisions with the event log."""
        from es_harness.store import verification

        return verification.replay_run(self.get(run), self.registry)

    def verify(self) -> "VerificationResult":
        """Check every hash in the store."""
        from es_harness.store import verification

        return verification.verify_store(self.store.open())

    def diff(self, a: RunIdentifier, b: RunIdentifier) -> "Comparison":
        from es_harness.projections.comparison import compare_runs

        left, right = self.get(a), self.get(b)
        return compare_runs(left.state, right.state, left.events, right.events)

    def import_runs(self, *paths: str | Path) -> list["ImportResult"]:
        """Import `paths`: bundles, run directories of the original harness, or directories that contain either."""
        from es_harness.importers.run_import import import_paths

        return import_paths(self.store, paths)

    def import_ratings(
        self, path: str | Path, *, key: str | Path | None = None, rater: str | None = None, scales: Names = ()
    ) -> "RatingsImportResult":
        """Import the ratings at `path`: a table from raters, or an .eval file scored by Inspect AI.

        `key` is the key file of a blinded export. `scales` names the columns to import (default: those with ratings).
        """
        from es_harness.importers.ratings.rating_import import import_ratings

        key_path = Path(key).expanduser() if key else None
        return import_ratings(self.store, Path(path).expanduser(), key_path, rater, _split_names(scales))

    def audit(self, *runs: RunSelection) -> list["Finding"]:
        """Find threats to the validity of `runs` (default: all runs)."""
        from es_harness.analysis.audit import collect_findings
        from es_harness.analysis.score_cache import get_scores

        scored_runs = get_scores(self.store, self.store.select_run_ids(runs or None))
        return collect_findings(run.audit for run in scored_runs if run.audit)

    def report(
        self,
        *runs: RunSelection,
        by: Names = (),
        study: Names | None = None,
        measures: Sequence["Measure"] = (),
        primary: str | None = None,
    ) -> "Report":
        """Compare `runs` (default: all runs) across the options in `by` (default: the study's factors)."""
        from es_harness.analysis.selection import create_report

        return create_report(self.store, runs, _split_names(by), _split_names(study), measures, primary)

    def export_report(self, report: "Report", path: str | Path) -> Path:
        """Write `report` to `path` as one HTML file, including the turns from which its statistics were computed."""
        from es_harness.viewer.export import write_report_html

        return write_report_html(self.store, report, Path(path).expanduser())

    def export(
        self,
        runs: RunSelection | None,
        directory: str | Path,
        format: Format = "artifact",
        *,
        blind: bool = False,
        key: str | Path | None = None,
        study: Names | None = None,
        by: Names = (),
        measures: Sequence["Measure"] = (),
        supporting: bool = False,
    ) -> list[Path]:
        """Export `runs` (all runs if None) to `directory` in `format`, and return the written paths.

        If `blind` is true, write the unblinding key to `key` (default: DIRECTORY-key.csv).
        A table has the rows of the report with the same arguments. `supporting` adds prefixes and donors.
        """
        from es_harness.analysis.selection import SelectedRuns
        from es_harness.exporters import writers
        from es_harness.exporters.rows import Dataset

        selection = SelectedRuns(self.store, () if runs is None else [runs], _split_names(study))
        directory = Path(directory).expanduser()
        if format not in get_args(Format):
            raise Refused(f"unknown format {format!r}: use one of {', '.join(get_args(Format))}")
        if key and not blind:
            raise Refused("--key sets the file to which --blind writes its key: add --blind, or omit --key")
        if format in ("artifact", "html"):
            if blind:
                raise Refused(
                    f"--format {format} shows the conditions, so it cannot be blinded: use csv, parquet or eval"
                )
            return self._export_runs(
                selection.run_ids if study and not supporting else selection.all_run_ids, directory, format
            )
        dataset = Dataset(selection, _split_names(by), measures, supporting=supporting)
        if blind:
            return writers.export_blind_dataset(
                dataset, directory, format, Path(key or f"{directory.resolve()}-key.csv").expanduser()
            )
        return writers.export_dataset(dataset, directory, format)

    def _export_runs(self, names: list[str], directory: Path, format: Format) -> list[Path]:
        from es_harness.viewer.export import write_run_html

        paths = {name: directory / name if len(names) > 1 else directory for name in names}
        if format == "html":
            return [write_run_html(self.store, self.get(name), path) for name, path in paths.items()]
        return [self.get(name).export(path) for name, path in paths.items()]

    def frame(
        self,
        *runs: RunSelection,
        table: Literal["runs", "turns", "events", "answers"] = "runs",
        study: Names | None = None,
        by: Names = (),
        measures: Sequence["Measure"] = (),
        supporting: bool = False,
    ) -> "DataFrame":
        """Return the table named `table` as a pandas data frame, with the same rows that `export` writes."""
        from es_harness.analysis.selection import SelectedRuns
        from es_harness.exporters.dataframes import build_dataframe
        from es_harness.exporters.rows import Dataset

        selection = SelectedRuns(self.store, runs, _split_names(study))
        return build_dataframe(Dataset(selection, _split_names(by), measures, supporting=supporting), table)

    def plan_study(self, file: str | Path) -> "StudyDesigned":
        """Validate the study in `file` and return its design, without running or storing anything."""
        from es_harness.study import planner

        return planner.build_design(Path(file).expanduser(), self.store, self.registry)

    def power(self, design: "StudyDesigned") -> "Power":
        """Estimate the smallest attainable p-value of `design`, and the smallest effect detectable with 80% power."""
        from es_harness.study import power

        return power.compute_power(design, self.store)

    def calibrate_study(self, file: str | Path, *, ability: str | None = None) -> "Calibration":
        """Run the design in `file` against simulated subjects, in a temporary store, and check its primary outcome."""
        from es_harness.calibration.calibrator import calibrate_study

        return calibrate_study(Path(file).expanduser(), self.store, self._plugin_paths, ability)

    def run_study(
        self,
        file: str | Path,
        *,
        jobs: int | None = None,
        queue: bool = False,
        say: "ProgressCallback" = lambda _: None,
        cancellation: "CancellationToken | None" = None,
    ) -> "StudyStatus":
        """Execute the remaining runs of the study in `file`, locally or, if `queue` is true, on workers.

        `jobs` is the number of concurrent runs (default: the most that is safe on the study's servers). `say` receives
        progress messages.
        """
        from es_harness.plugin import load_plugins
        from es_harness.study import extension, job_count, progress, scheduler
        from es_harness.study.config import load_study_file

        job_count.check_job_count(jobs, is_queued=queue)
        design, study = self.plan_study(file), load_study_file(Path(file).expanduser(), self.registry)
        if queue:
            from es_harness.study.queue import enqueue_and_wait

            extension.register_design(self.store, design)
            enqueue_and_wait(self.store, design, say, study.max_total_tokens)
        else:
            with self._open_runner(None, cancellation) as study_runner:
                study_runner.registry = load_plugins(study.plugin, self.registry)
                extension.register_design(self.store, design)
                scheduler.run_study(study_runner, design, say, study.max_total_tokens, jobs)
        return progress.get_study_status(self.store, design)

    def extract_study(
        self,
        study: str,
        directory: str | Path,
        *,
        bundle: str | Path | None = None,
        name: str | None = None,
        **options: OptionValue,
    ) -> "ExtractedStudy":
        """Write the study file and input files of `study`, from `bundle` or else the store, into `directory`.

        `name` renames the study, by default to STUDY-repeat. `options` replace its model and deployment options.
        """
        from es_harness.study import extraction

        if bundle:
            return extraction.extract_from_bundle(
                Path(bundle).expanduser(), study, Path(directory).expanduser(), name, options
            )
        return extraction.extract_study(self.store, study, Path(directory).expanduser(), name, options)

    def studies(self) -> list["StudyStatus"]:
        from es_harness.study.progress import get_study_status

        return [get_study_status(self.store, design) for design in self.store.read_studies().values()]

    def work(
        self,
        *,
        jobs: int | None = None,
        until_done: bool = False,
        say: "ProgressCallback" = lambda _: None,
        **deployment_options: OptionValue,
    ) -> None:
        """Execute queued runs on this machine's guest and servers, with up to `jobs` concurrent runs.

        If `until_done` is true, return when no run is queued or active; otherwise run indefinitely.
        """
        from es_harness.study.worker import Worker

        Worker(self.store, deployment_options, say, self.registry, jobs).run_jobs(until_done=until_done)

    def view(self, port: int = 0, measures: Sequence["Measure"] = ()) -> "Viewer":
        """Return a viewer bound to `port` on loopback. Call its `serve_forever` method to serve it at its `url`."""
        from es_harness.viewer.server import Viewer

        return Viewer(self.store, port, measures)

    def pack(self, runs: RunSelection | None, path: str | Path, *, smallest: bool = False) -> str:
        """Write `runs` (all runs if None) to a bundle at `path`, and return the bundle's hash (its seal).

        The bundle includes the ancestors, donors, studies and ratings of those runs.
        `smallest` selects slower, stronger compression.
        """
        from es_harness.analysis import ratings
        from replay import bundle

        names = dict.fromkeys(self.store.select_run_ids(runs))
        # Include the study designs; otherwise a report on the bundle would count prefixes as runs of a cell.
        studies = [
            study.run_id
            for study in self.store.read_studies().values()
            if any(run.run_id in names for run in study.plan)
        ]
        rated = [event.run_id for event in ratings.load_ratings(self.store) if event.rated.run in names]
        return bundle.write_bundle(
            self.store.open(), [*studies, *names, *rated], Path(path).expanduser(), smallest=smallest
        )

    @staticmethod
    def doctor(**options: OptionValue) -> Sequence["Check"]:
        """Check the guest and the server that `options` select."""
        from es_harness.doctor import run_checks

        return run_checks(options)
