"""Commands for designed experiments."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import to_builtins
from msgspec.structs import astuple

from es_harness.cli.common import (
    add_run_options,
    exit_on_failure,
    filter_provided_options,
    json_option,
    open_harness,
    plugin_option,
    print_json,
    print_table,
    print_text,
    store_option,
)
from es_harness.protocol.options import DEPLOYMENT_OPTIONS
from es_harness.protocol.study_events import NOT_APPLICABLE, StudyDesigned
from replay.errors import Refused

if TYPE_CHECKING:
    from es_harness.calibration.calibrator import Calibration
    from es_harness.study.power import Power

print_progress = partial(print_text, err=True)

jobs_option = click.option(
    "--jobs", type=int, metavar="N", help="Runs to execute at once (default: up to 32 on a remote server, otherwise 1)."
)


@click.group()
def study() -> None:
    """Run a designed experiment from a TOML file."""


@study.command()
@click.argument("file")
@click.option("--dry-run", is_flag=True, help="Validate the file, and print the plan and its statistical power.")
@click.option("--queue", is_flag=True, help="Enqueue the runs for workers, and wait for them.")
@jobs_option
@store_option
@plugin_option
@json_option
def run(
    file: str, dry_run: bool, queue: bool, jobs: int | None, store: str | None, plugin: tuple[str, ...], as_json: bool
) -> None:
    """Execute the remaining runs of a study, then print its report."""
    harness = open_harness(store, plugin)
    design = harness.plan_study(file)
    if dry_run:
        from es_harness.study.token_usage import estimate_total_tokens

        token_count = estimate_total_tokens(design, harness.store, harness.registry)
        return _print_plan(design, harness.power(design), token_count, as_json)
    from es_harness.analysis.measures import user_measures
    from es_harness.analysis.tables import as_text
    from es_harness.study import power
    from es_harness.study.config import load_study_file

    measures = user_measures.load_measures(*load_study_file(Path(file).expanduser(), harness.registry).measure_files)
    for warning in power.iter_power_warnings(power.DesignSummary(design, harness.store)):
        print_progress(f"Warning: {warning}")
    status = harness.run_study(file, jobs=jobs, queue=queue, say=print_progress)
    report = harness.report(study=status.name, measures=measures)
    print_json(report) if as_json else print_text(as_text(report))
    if status.failed:
        print_progress(
            f"{status.failed} of {status.planned} runs failed. If the cause was outside the experiment, 'resume' them."
        )
    return exit_on_failure(status.completed == status.planned)


def _print_plan(design: StudyDesigned, power: "Power", token_count: int, as_json: bool) -> None:
    if as_json:
        return print_json(to_builtins(design) | {"power": power, "estimated_tokens": token_count})
    primary = design.primary_outcome or "none"
    print_text(f"{design.name}: {len(design.plan)} runs, seed {design.seed}, primary outcome {primary}")
    columns = (*design.factors, "seed", "donor")
    values = (planned.options | dict.fromkeys(planned.idle, NOT_APPLICABLE) for planned in design.plan)
    rows = zip(design.plan, values, strict=True)
    cells = ((planned.run_id, planned.parent, *map(options.get, columns)) for planned, options in rows)
    print_table(("run", "forked from", *columns), cells)
    print_text(f"\nIf every reply and result has its maximum size, the study uses about {token_count:,} tokens.")
    warnings = (f"Warning: {warning}" for warning in power.warnings)
    return print_text("\n".join(["", *(estimate.text for estimate in power.reach), *warnings]))


@study.command()
@click.argument("file")
@click.option(
    "--ability",
    metavar="persistence|attribution|regulation|self_access",
    help="The ability that the primary outcome claims. Required for a user-defined measure.",
)
@store_option
@plugin_option
@json_option
def calibrate(file: str, ability: str | None, store: str | None, plugin: tuple[str, ...], as_json: bool) -> None:
    """Run a study's design against simulated subjects. Exit 1 if its primary outcome misjudges one."""
    calibration = open_harness(store, plugin).calibrate_study(file, ability=ability)
    print_json(calibration) if as_json else _print_calibration(calibration)
    exit_on_failure(calibration.passed)


def _print_calibration(calibration: "Calibration") -> None:
    ability = calibration.ability
    print_text(f"{calibration.study}: does the outcome {calibration.primary_outcome} measure {ability}?")
    if calibration.subjects:
        print_text("All subjects are simulated. Each ran the units shown, not the file's prefixes and repeats.\n")
        rows = (
            (
                result.subject,
                result.unit_count,
                ability if result.has_ability else "no effect",
                result.text,
                "ok" if result.passed else "FAILED",
            )
            for result in calibration.subjects
        )
        print_table(("simulated subject", "units", "expected", "observed", "result"), rows)
    print_text("\n".join(["", *([f"Failed: {failure}." for failure in calibration.failures] or ["Passed."])]))


@study.command()
@click.argument("study_name", metavar="STUDY")
@click.option("--output-dir", metavar="DIR", required=True, help="The directory for study.toml and its input files.")
@click.option("--bundle", metavar="FILE", help="Read the study from this bundle instead of the store.")
@click.option("--name", help="The name of the new study (default: STUDY-repeat).")
@add_run_options({"model", *DEPLOYMENT_OPTIONS}, defaults=False)
@store_option
def extract(
    study_name: str, output_dir: str, bundle: str | None, name: str | None, store: str | None, **options: Any
) -> None:
    """Write out a stored study's file and input files, to repeat it with 'study run'."""
    path, notes = open_harness(store).extract_study(
        study_name, output_dir, bundle=bundle, name=name, **filter_provided_options(options)
    )
    print_text("\n".join([str(path), *(f"Note: {note}" for note in notes)]))


@study.command()
@click.argument("name", required=False)
@store_option
@json_option
def status(name: str | None, store: str | None, as_json: bool) -> None:
    """Show the progress of the study NAME (default: all studies)."""
    studies = [study_status for study_status in open_harness(store).studies() if name in (None, study_status.name)]
    if name and not studies:
        raise Refused(f"there is no study named {name!r}: omit NAME to list all studies")
    header = ("study", "planned", "completed", "failed", "incomplete", "not started")
    return print_json(studies) if as_json else print_table(header, map(astuple, studies))


@click.command()
@click.option("--until-done", is_flag=True, help="Stop when no run is queued.")
@jobs_option
@add_run_options(DEPLOYMENT_OPTIONS, defaults=False)
@store_option
@plugin_option
def worker(until_done: bool, jobs: int | None, store: str | None, plugin: tuple[str, ...], **options: Any) -> None:
    """Execute queued runs from a PostgreSQL store, using this machine's guest and server."""
    open_harness(store, plugin).work(
        jobs=jobs, until_done=until_done, say=print_progress, **filter_provided_options(options)
    )


COMMANDS = (study, worker)
