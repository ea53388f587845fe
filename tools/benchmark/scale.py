"""Benchmark every command on a typical input and on inputs at least ten times larger."""

import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from es_harness import Harness
from es_harness.protocol.options import format_flag
from es_harness.servers.managed import weights
from tools.benchmark import workload
from tools.benchmark.peers import BIN_DIRECTORY, ROOT, Row, record_study

GUIDED: dict[str, Any] = {"scaffold_source": "qwen-guided", "practice_steps": 1, "max_steps": 1000}
VECTOR_MODEL = "SmolLM2-135M-Instruct"
Call = Callable[[Harness], object]


def measure_command(directory: Path, line: str, call: Call | None) -> str:
    """Format the seconds of the command `line`, those of its Python equivalent `call`, and its peak memory."""
    started_at = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # Measure through GNU time, because a child process inherits its parent's peak memory.
    timer = ["/usr/bin/time", "-f", "%M", "-o", directory / "peak"]
    status = subprocess.run([*timer, BIN_DIRECTORY / "es-harness", *line.split()], cwd=directory, **quiet).returncode
    assert status == 0 or (status == 1 and line.startswith("audit")), line
    seconds, peak_mb = time.perf_counter() - started_at, int((directory / "peak").read_text().split()[-1]) // 1024
    if not call:
        return f"{seconds:.2f}, {peak_mb} MB"
    with Harness(directory / "runs.sqlite") as harness:
        started_at = time.perf_counter()
        call(harness)
        return f"{seconds:.2f} ({time.perf_counter() - started_at:.2f}), {peak_mb} MB"


def _format_flags(options: dict[str, Any]) -> str:
    return " ".join(f"{format_flag(name)} {str(value).lower()}" for name, value in options.items())


def measure_single_run(directory: Path, steps: int, logprobs: bool) -> dict[str, str]:
    directory.mkdir()
    with workload.run_server(steps, logprobs=logprobs) as url:
        cells = {
            "run": measure_command(
                directory,
                f"run --run-id r --base-url {url} {_format_flags(GUIDED)}",
                lambda h: h.run("r2", base_url=url, **GUIDED),
            )
        }
        with Harness(directory / "runs.sqlite") as harness:
            last_position = harness.get("r").checkpoints()[-2].position
            first_reply = harness.get("r").state.turns[0].position
        forks: dict[str, dict[str, Any]] = {
            "fork, near the end": {},
            "the same, recorded and asked": {"signals": "recorded", "donor": "r2", "ask": "coupling,recognition"},
            "the same, with a decoy": {"signals": "decoy", "donor": "r2", "shared_server": True},
            "the same, with a turn dropped": {"drop": first_reply},
        }
        for name, changes in forks.items():
            call = partial(Harness.fork, run="r", at=last_position, **changes)
            cells[name] = measure_command(directory, f"fork r --at {last_position} {_format_flags(changes)}", call)
    commands: dict[str, Call | None] = {
        "show r": lambda h: h.get("r").transcript(),
        "show r --json": lambda h: h.get("r").artifact(),
        "events r --json": lambda h: h.get("r").events,
        "checkpoints r": lambda h: h.get("r").checkpoints(),
        "replay r": lambda h: h.replay("r"),
        "diff r r2": lambda h: h.diff("r", "r2"),
        "audit r": lambda h: h.audit("r"),
        "export r --output-dir a": lambda h: h.export("r", directory / "a2"),
        "export r --output-dir h --format html": lambda h: h.export("r", directory / "h2", "html"),
        "export r --output-dir c --format csv": lambda h: h.export("r", directory / "c2", "csv"),
        "pack r -o b": lambda h: h.pack("r", directory / "b2"),
        "import b --store other": lambda _: Harness(directory / "third").import_runs(directory / "b"),
    }
    cells |= {line: measure_command(directory, line, call) for line, call in commands.items()}
    return cells | {"view, first screen": time_first_render(directory, "#run?run=r", ".turn")}


def measure_many_runs(directory: Path, runs: int, forks: bool) -> dict[str, str]:
    directory.mkdir()
    with workload.run_server(4, varied=not forks) as url:
        started_at = time.perf_counter()
        record_study(directory, url, runs, "prefixes = 1" if forks else "")
        cells = {"study run": f"{time.perf_counter() - started_at:.1f}"}
    with Harness(directory / "runs.sqlite") as harness:
        rated = "".join(f"{run.run_id},{number % 5}\n" for number, run in enumerate(harness.ls()))
    (sheet := directory / "sheet.csv").write_text(f"run_id,ownership\n{rated}")
    commands: dict[str, Call | None] = {
        "ls": Harness.ls,
        "study run study.toml --dry-run": lambda h: h.power(h.plan_study(directory / "study.toml")),
        "study status": Harness.studies,
        "study extract many --output-dir e": lambda h: h.extract_study("many", directory / "e2"),
        "verify": Harness.verify,
        "audit": Harness.audit,
        "report": Harness.report,
        "report --html r.html": lambda h: h.export_report(h.report(), directory / "r2.html"),
        "export --output-dir d --format csv --blind": lambda h: h.export(None, directory / "d2", "csv", blind=True),
        "export --output-dir p --format parquet": lambda h: h.export(None, directory / "p2", "parquet"),
        "pack -o b": lambda h: h.pack(None, directory / "b2"),
        "import b --store other": lambda _: Harness(directory / "third").import_runs(directory / "b"),
        "ratings import sheet.csv --rater a": lambda h: h.import_ratings(sheet, rater="b"),
    }
    cells |= {line: measure_command(directory, line, call) for line, call in commands.items()}
    return cells | {"view, first screen": time_first_render(directory, "", "tbody tr")}


def measure_calibration(directory: Path, example: str) -> dict[str, str]:
    file = ROOT / "docs" / "examples" / example
    cell = measure_command(directory, f"study calibrate {file}", lambda h: h.calibrate_study(file))
    return {"study calibrate": cell}


def measure_vectors(directory: Path, copy_count: int) -> dict[str, str]:
    """Time the vector commands on `copy_count` copies of the example's prompts."""
    directory.mkdir()
    for name in ("ocean.txt", "neutral.txt"):
        (directory / name).write_text((ROOT / "docs" / "examples" / "vectors" / name).read_text() * copy_count)
    weights.resolve_model_path(VECTOR_MODEL)  # Exclude download time.
    lines = {
        "vector make": f"--model {VECTOR_MODEL} --positive ocean.txt --negative neutral.txt -o ocean.gguf",
        "vector random": "ocean.gguf -o random.gguf",
    }
    return {command: measure_command(directory, f"{command} {flags}", None) for command, flags in lines.items()}


def time_first_render(directory: Path, fragment: str, selector: str) -> str:
    """Measure the time from the first request to a cold viewer until `selector` appears."""
    import shutil

    from playwright.sync_api import sync_playwright

    with Harness(directory / "runs.sqlite") as harness, harness.view() as viewer, sync_playwright() as playwright:
        threading.Thread(target=viewer.serve_forever, daemon=True).start()
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        time.sleep(2)
        started_at = time.perf_counter()
        page.goto(viewer.url + fragment)
        page.wait_for_selector(selector)
        seconds = time.perf_counter() - started_at
        viewer.shutdown()
    return f"{seconds:.2f}"


def _iter_table_rows(columns: dict[str, dict[str, str]]) -> Iterator[Row]:
    yield ("Command", *columns)
    yield ("---",) * (len(columns) + 1)
    for line in next(iter(columns.values())):
        yield (f"`{line}`", *(cells[line] for cells in columns.values()))


def iter_command_rows(temp_dir: Path) -> Iterator[Row]:
    runs = {"16 steps": (16, False), "100 steps with logprobs": (100, True), "1,000 steps": (1000, False)}
    yield from _iter_table_rows(
        {name: measure_single_run(temp_dir / f"one{index}", *size) for index, (name, size) in enumerate(runs.items())}
    )
    stores = {"100 runs": (100, False), "1,000 forks of one prefix": (1000, True), "5,000 runs": (5000, False)}
    yield from _iter_table_rows(
        {name: measure_many_runs(temp_dir / f"many{index}", *size) for index, (name, size) in enumerate(stores.items())}
    )
    examples = ("signals-small.toml", "ownership.toml")
    yield from _iter_table_rows({name: measure_calibration(temp_dir, name) for name in examples})
    yield from _iter_table_rows(
        {f"{count} times the example": measure_vectors(temp_dir / f"vectors{count}", count) for count in (1, 10)}
    )


def iter_prefix_rows(temp_dir: Path) -> Iterator[Row]:
    """Yield rows that time forks, including their prefix, against full runs. Each study loads the server once."""
    options = 'model = "SmolLM2-135M-Instruct"\nscaffold_source = "qwen-guided"\npractice_steps = 6\n'
    options += "practice_tokens = 128\nmax_steps = 1\nmax_tokens = 32\n"
    seconds = {}
    for name, preamble in (("forks", "prefixes = 1"), ("runs", "")):
        (file := temp_dir / f"{name}.toml").write_text(
            f'name = "{name}"\nrepeats = 20\n{preamble}\n[options]\n{options}'
        )
        with Harness(temp_dir / "runs.sqlite") as harness:
            started_at = time.perf_counter()
            status = harness.run_study(file)
            seconds[name] = time.perf_counter() - started_at
        yield (f"20 {name}", f"{status.completed} of {status.planned} completed", f"{seconds[name]:.0f} s")
    yield ("ratio", "", f"{seconds['runs'] / seconds['forks']:.1f}")
