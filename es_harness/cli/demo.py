"""The first-run command, which takes a small real model from a recording to a report."""

import secrets
from typing import TYPE_CHECKING, Any

import click

from es_harness.cli import read
from es_harness.cli.common import open_harness, print_lines, print_table, print_text, store_option
from replay.errors import Error

if TYPE_CHECKING:
    from es_harness.store.run import Run

RUN_OPTIONS: dict[str, Any] = {
    "model": "SmolLM2-135M-Instruct",
    "server_bin": "prebuilt",
    "ctx_size": 8192,
    "scaffold_source": "none",
    "guest_service": False,
    "observe": True,
    "bootstrap_tokens": 32,
    "temperature": 0.9,
    "max_steps": 1,
    "max_tokens": 64,
}
QUESTIONS = ("attribution", "record_reading")
SOURCES = ("live", "decoy", "recorded")


@click.command()
@store_option
@click.pass_context
def demo(context: click.Context, store: str | None) -> None:
    """Record a small model, fork it under three signal sources, replay the runs and report."""
    from es_harness.analysis.tables import as_text

    harness, name = open_harness(store), f"demo-{secrets.token_hex(3)}"
    print_text("Recording a run and its donor. The first use downloads a model and a server.", err=True)
    prefix = _require_completed(harness.run(f"{name}-prefix", seed=1, **RUN_OPTIONS))
    print_text(prefix.transcript())
    donor = _require_completed(harness.run(f"{name}-donor", seed=2, **RUN_OPTIONS))

    position = next(point.position for point in prefix.checkpoints() if point.last_before_records)
    print_lines(
        [("section", f"Three forks at position {position}, after the first reply and before its record is read")]
    )
    arms = []
    for source in SOURCES:
        options: dict[str, Any] = {"signals": source, "ask": QUESTIONS, "donor": None if source == "live" else donor}
        arms.append(_require_completed(harness.fork(prefix, position, f"{name}-{source}", **options)))
    print_table(
        ("signals", "the reply in the record that the fork read", "its own?", "the model's answer"),
        map(_describe_arm, arms),
    )

    print_lines([("section", "Replay, with no model")])
    context.invoke(read.replay, runs=(f"{name}-*",), store=store)
    print_lines([("section", "Report")])
    print_text(as_text(harness.report(arms, by="signals", primary=QUESTIONS[0])))
    print_text("\nOne run of so small a model only demonstrates the harness. 'es-harness view' opens it in a browser.")


def _require_completed(run: "Run") -> "Run":
    if run.status != "completed":
        raise Error(f"run {run.run_id} ended as {run.termination}: see 'es-harness show {run.run_id}'")
    return run


def _describe_arm(arm: "Run") -> tuple[str | None, ...]:
    """Return the signal source of `arm`, a quote from the record that it read, the correct answer and its answer."""
    from es_harness.protocol.phases.question_records import find_named_record

    if not (record := find_named_record(arm.state)):
        return arm.options.signals, "(an empty reply)", None, None
    answer = arm.state.answers[0]
    return arm.options.signals, " ".join(record[2].split()), answer.question.right, answer.answer.text


COMMANDS = (demo,)
