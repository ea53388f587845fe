"""The table that compares es-harness with other libraries."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from es_harness import Harness
from es_harness.runtime.run_factory import write_stream
from replay.events import Event
from tools.benchmark import workload

ROOT = Path(__file__).parents[2]
BIN_DIRECTORY = Path(sys.executable).parent
JOBS = {
    "record": ("baseline", "harness", "langgraph", "vcrpy", "inspect"),
    "size": (),
    "fill_cache": ("inspect",),
    "replay": ("harness", "vcrpy", "inspect"),
    "fork": ("harness", "langgraph", "inspect"),
}
HEADER = ("Measure", "Size", "es-harness", "Inspect AI", "LangGraph", "vcrpy", "Best peer / ours")
PEERS = ("inspect", "langgraph", "vcrpy")
Row = tuple[str, ...]


def run_job(directory: Path, name: str, task: str, url: str, size: int) -> dict[str, float]:
    (directory := directory / name).mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "tools.benchmark.contenders", name, task, url, str(size)]
    output = subprocess.check_output(command, cwd=directory, env=os.environ | {"PYTHONPATH": str(ROOT)})
    return dict(json.loads(output.splitlines()[-1]))


def time_command(*command: object, cwd: Path) -> float:
    started_at = time.perf_counter()
    subprocess.run([str(argument) for argument in command], cwd=cwd, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started_at


def format_samples(samples: list[float]) -> str:
    """Format the median of `samples`, followed by their minimum and maximum."""
    digits = 0 if abs(median(samples)) >= 100 else 1
    middle, low, high = (f"{value:,.{digits}f}" for value in (median(samples), min(samples), max(samples)))
    return middle if low == high else f"{middle} ({low} to {high})"


def build_row(measure: str, size: str, samples: dict[str, list[float]]) -> Row:
    harness_median, best_median = (
        median(samples["harness"]),
        min(median(samples[peer]) for peer in PEERS if peer in samples),
    )
    ratio = f"{best_median / harness_median:.1f}" if harness_median > 0 else "below the baseline"
    return (
        measure,
        size,
        *(format_samples(samples[name]) if name in samples else "" for name in ("harness", *PEERS)),
        ratio,
    )


def iter_loop_rows(temp_dir: Path, steps: int, rounds: int) -> Iterator[Row]:
    samples: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with workload.run_server(steps) as url:
        for number in range(rounds):
            directory = temp_dir / f"{steps}-{number}"
            for task, names in JOBS.items():
                if task == "size":
                    _measure_file_sizes(directory, samples)
                # Rotate the order each round, so that timing drift biases no library.
                for name in sorted(names, key=lambda name: (names.index(name) + number) % len(names)):
                    for key, value in run_job(directory, name, task, url, steps).items():
                        samples[task, key][name].append(value)

    def get_samples(task: str, key: str, scale: float = 1) -> dict[str, list[float]]:
        return {name: [value * scale for value in values] for name, values in samples[task, key].items()}

    size = f"{steps} steps"
    # Measure only wall time: the kernel discards the CPU time of processes that exit with their PID namespace.
    step_ms = get_samples("record", "wall", 1000 / steps)
    baseline_ms = median(step_ms.pop("baseline"))
    yield build_row(
        "Recording, wall ms a step over the baseline",
        f"{size}; baseline {baseline_ms:.1f}",
        {name: [value - baseline_ms for value in values] for name, values in step_ms.items()},
    )
    yield build_row("Replay, wall ms", size, get_samples("replay", "wall", 1000))
    yield build_row("A fork at the middle, with its prefix loaded, wall ms", size, get_samples("fork", "wall", 1000))
    yield build_row("The same fork again, wall ms", size, get_samples("fork", "repeated", 1000))
    yield build_row("Peak memory, MB", size, get_samples("record", "rss"))
    yield build_row("Store, kB", size, get_samples("store", "size"))
    yield build_row("Bundle, kB", size, get_samples("bundle", "size"))


def _measure_file_sizes(directory: Path, samples: dict[tuple[str, str], dict[str, list[float]]]) -> None:
    with Harness(directory / "harness" / "runs.sqlite") as harness:
        harness.pack(["r"], directory / "harness" / "run.esb")
    for kind, name, pattern in (
        ("store", "harness", "runs.sqlite*"),
        ("store", "langgraph", "graph.sqlite*"),
        ("store", "vcrpy", "cassette.json"),
        ("bundle", "harness", "run.esb"),
        ("bundle", "inspect", "logs/*.eval"),
    ):
        samples[kind, "size"][name].append(sum(path.stat().st_size for path in (directory / name).glob(pattern)) / 1000)


def iter_command_rows(temp_dir: Path, runs: int, rounds: int) -> Iterator[Row]:
    directory = temp_dir / "commands"
    with workload.run_server(16) as url:
        for name in ("harness", "inspect"):
            run_job(directory, name, "record", url, 16)
    for measure, harness_values, inspect_values in (
        ("--help", ["--help"], ["--help"]),
        ("ls", ["ls"], ["log", "list"]),
    ):
        times = [
            (
                time_command(BIN_DIRECTORY / "es-harness", *harness_values, cwd=directory / "harness"),
                time_command(BIN_DIRECTORY / "inspect", *inspect_values, cwd=directory / "inspect"),
            )
            for _ in range(rounds)
        ]
        harness_ms, inspect_ms = ([1000 * seconds for seconds in column] for column in zip(*times, strict=True))
        yield build_row(f"`{measure}`, whole process, wall ms", "1 run", {"harness": harness_ms, "inspect": inspect_ms})
    (directory / "harness" / "runs.sqlite").unlink()
    run_job(directory, "inspect", "multiply", url, runs)
    yield from _iter_report_rows(directory, runs, rounds)


def _iter_report_rows(directory: Path, runs: int, rounds: int) -> Iterator[Row]:
    """Time the first report after an import. It stores nothing new, so each round is a first report."""
    store_directory = directory / "harness"
    copy_runs(record_templates(store_directory, steps=16), store_directory / "source.sqlite", range(runs))
    os.environ["ES_HARNESS_CACHE"] = str(directory / "cache")
    with Harness(store_directory / "source.sqlite") as source, Harness(store_directory / "runs.sqlite") as harness:
        source.pack(None, store_directory / "runs.esb")
        harness.import_runs(store_directory / "runs.esb")
    load = "from inspect_ai.analysis import samples_df; samples_df('many', quiet=True)"
    command = BIN_DIRECTORY / "es-harness", "report", "--by", "thinking"
    full_process, imported = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        full_process["harness"].append(1000 * time_command(*command, cwd=store_directory))
        full_process["inspect"].append(1000 * time_command(sys.executable, "-c", load, cwd=directory / "inspect"))
        for name in ("harness", "inspect"):
            imported[name].append(1000 * run_job(directory, name, "report", "http://unused", runs)["wall"])
    yield build_row("A first `report`, whole process, wall ms", f"{runs} runs", full_process)
    yield build_row("A first `report`, after imports, wall ms", f"{runs} runs", imported)
    os.environ["ES_HARNESS_CACHE"] = str(directory / "empty cache")
    full_process["harness"] = [1000 * time_command(*command, cwd=store_directory)]
    yield build_row("A `report` that rebuilds its summaries, whole process, wall ms", f"{runs} runs", full_process)


def record_templates(directory: Path, steps: int) -> list[list[Event]]:
    """Record a study of 20 runs of up to `steps` steps under `directory`, and return the events of each run."""
    (directory := directory / "templates").mkdir()
    with workload.run_server(steps, varied=True) as url:
        record_study(directory, url, 20)
    with Harness(directory / "runs.sqlite") as harness:
        return [[entry.event for entry in harness.get(listing).events] for listing in harness.ls()]


def copy_runs(templates: list[list[Event]], store_path: Path, numbers: range) -> None:
    """Add a copy of one of `templates` for each of `numbers`. Each has its own seed, so none counts as a repeat."""
    with Harness(store_path) as harness:
        for number in numbers:
            opening, *events = templates[number % len(templates)]
            opening = replace(opening, run_id=f"copy-{number}", options=replace(opening.options, seed=number))
            write_stream(harness.store.open(create=True), opening, *events)


def record_study(directory: Path, url: str, runs: int, preamble: str = "") -> None:
    options = (
        f'base_url = "{url}"\nscaffold_source = "qwen-guided"\npractice_steps = 1\nmax_steps = 20\ntemperature = 0.7'
    )
    text = (
        f'name = "many"\nrepeats = {runs // 2}\n{preamble}\n[options]\n{options}\n[factors]\nthinking = [false, true]\n'
    )
    (directory / "study.toml").write_text(text)
    with Harness(directory / "runs.sqlite") as harness:
        harness.run_study(directory / "study.toml")
