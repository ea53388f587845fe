"""Count the tokens that the managed servers evaluated and generated in a recorded study, by request kind."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from es_harness import Harness
from es_harness.protocol import events as ev
from tools.benchmark.peers import ROOT, Row


class ServerWork(NamedTuple):
    """The work that the servers reported, by request kind. A decoy's requests have the kind "decoy"."""

    evaluated: Counter[str]
    """Prompt tokens, excluding those from the prompt cache."""
    generated: Counter[str]
    seconds: float


def sum_server_work(harness: Harness, study: str) -> ServerWork:
    evaluated, generated, milliseconds, kind = Counter[str](), Counter[str](), 0.0, ""
    for planned in harness.store.read_studies()[study].plan:
        for event in (entry.event for entry in harness.get(planned.run_id).events if entry.run == planned.run_id):
            if isinstance(event, ev.ModelRequested):
                kind = "decoy" if event.decoy else event.kind
            elif isinstance(event, ev.CachePrimed):
                evaluated[kind] += event.evaluated
                milliseconds += event.evaluated_ms
            elif isinstance(event, ev.ModelReplied):
                timings = msgspec.json.decode(event.body).get("timings", {})
                evaluated[kind] += timings.get("prompt_n", 0)
                generated[kind] += timings.get("predicted_n", 0)
                milliseconds += timings.get("prompt_ms", 0) + timings.get("predicted_ms", 0)
    return ServerWork(evaluated, generated, milliseconds / 1000)


def iter_token_rows(temp_dir: Path) -> Iterator[Row]:
    """Yield the tokens for each family of the published study `attribution`."""
    with Harness(temp_dir / "runs.sqlite") as harness:
        harness.import_runs(ROOT / "docs" / "examples" / "attribution.esb")
        evaluated, generated, _ = sum_server_work(harness, "attribution")
        family_count = len({planned.parent for planned in harness.store.read_studies()["attribution"].plan} - {None})
    yield from (("Request kind", "Prompt tokens evaluated", "Tokens generated"), ("---",) * 3)
    evaluated["All"], generated["All"] = evaluated.total(), generated.total()
    for kind in evaluated:
        yield (kind, *(f"{counts[kind] / family_count:,.0f}" for counts in (evaluated, generated)))
