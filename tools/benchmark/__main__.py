"""Print benchmark results as Markdown tables. Install the compared libraries with `uv sync --group bench`."""

import compileall
import os
import platform
import sysconfig
import tempfile
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import click

from tools.benchmark import concurrency, growth, inspect_comparison, large_stores, peers, phases, real_model, scale

TABLES = ("peers", "large", "scale", "growth", "prefix", "server", "study", "inspect", "concurrency", "tokens")


def print_rows(rows: Iterable[Sequence[str]]) -> None:
    for row in rows:
        click.echo(f"| {' | '.join(row)} |")


def print_peer_table(directory: Path, steps: Sequence[int], rounds: int, runs: int) -> None:
    click.echo(", ".join(f"{name} {version(name)}" for name in ("inspect-ai", "langgraph", "vcrpy")))
    print_rows([peers.HEADER, ["---"] * len(peers.HEADER)])
    for size in steps:
        print_rows(peers.iter_loop_rows(directory, size, rounds if size <= 200 else 1))
    if runs:
        print_rows(peers.iter_command_rows(directory, runs, rounds))


@click.command()
@click.option("--steps", multiple=True, type=int, default=(16, 160, 800), show_default=True)
@click.option("--rounds", default=5, show_default=True, help="Rounds per median; always 1 above 200 steps.")
@click.option("--runs", default=1000, show_default=True, help="Runs in the report; 0 skips the command rows.")
@click.option("--table", type=click.Choice(TABLES), default="peers", show_default=True)
@click.option(
    "--model", default="SmolLM3-3B", show_default=True, help="The model of the server, study and inspect tables."
)
@click.option("--reference", type=click.Path(exists=True, path_type=Path), help="Path to a reference llama-server.")
def main(steps: tuple[int, ...], rounds: int, runs: int, table: str, model: str, reference: Path | None) -> None:
    """\b
    peers   comparison with other recording libraries
    large   the HTML report and the viewer's search, at five and ten times --runs
    scale   every command on large inputs
    growth  CPU time at a usual size and at ten times that size
    prefix  forks and full runs of a real model
    server  the managed server's speed, compared with a plain llama-server compiled for this CPU
    study   the prompt tokens and the time of a real three-source study
    inspect a real study's time, compared with Inspect AI making the same requests
    concurrency  studies of 60 and 600 runs on a server with 1 s of latency, compared with Inspect AI
    tokens  the tokens of a published study, by request kind
    """
    click.echo(f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}")
    # Precompile bytecode as pip does. uv does not, and compilation would be measured as import time.
    for source_directory in (
        sysconfig.get_path("purelib"),
        *(peers.ROOT / name for name in ("es_harness", "replay", "tools")),
    ):
        compileall.compile_dir(source_directory, quiet=2)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as temp_dir:
        directory = Path(temp_dir)
        os.environ["ES_HARNESS_PROMPT_CACHE"] = temp_dir  # Start with an empty prompt cache.
        match table:
            case "peers":
                print_peer_table(directory, steps, rounds, runs)
            case "large":
                print_rows(large_stores.iter_rows(directory, 10 * runs, rounds))
            case "scale":
                print_rows(scale.iter_command_rows(directory))
            case "growth":
                print_rows(growth.iter_growth_rows(directory, rounds))
            case "prefix":
                print_rows(scale.iter_prefix_rows(directory))
            case "server":
                print_rows(real_model.iter_speed_rows(directory, model, rounds, reference))
            case "study":
                print_rows(real_model.iter_study_rows(directory, model))
            case "inspect":
                print_rows(inspect_comparison.iter_study_rows(directory, model, rounds))
            case "concurrency":
                print_rows(concurrency.iter_study_rows(directory, (60, 600)))
            case "tokens":
                print_rows(phases.iter_token_rows(directory))


main()
