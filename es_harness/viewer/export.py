"""Export a run or a report as one self-contained HTML file."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from es_harness.analysis.audit import Finding
from es_harness.analysis.reporting.results import Report
from es_harness.analysis.score_cache import get_scores
from es_harness.projections.prompts import get_common_prefix_length
from es_harness.store.repository import RunRepository
from es_harness.store.run import Run
from es_harness.viewer.activity import get_activity
from es_harness.viewer.generation import build_generation
from es_harness.viewer.page import iter_page_chunks
from es_harness.viewer.report_view import build_report_view
from es_harness.viewer.run_view import RunViewContext, build_run_view, group_ratings_by_run
from es_harness.viewer.timeline import FULL_VIEW, VIEWS
from es_harness.viewer.tool_results import build_unabridged_blocks
from replay.atomic_write import stage_files


def write_run_html(store: RunRepository, run: Run, directory: Path) -> Path:
    state, context = (
        run.state,
        RunViewContext(get_activity(run.event_store, run.run_id), group_ratings_by_run(store)[run.run_id]),
    )
    run_data = {
        "views": [build_run_view(run, context, view.name) for view in VIEWS],
        "unabridged": {
            turn.position: build_unabridged_blocks(state, turn) for turn in state.turns if turn.cut and turn.call
        },
        "generations": list(_iter_generations(run)),
    }
    return _write_page(directory / "index.html", None, [(run.run_id, run_data)])


def write_report_html(store: RunRepository, report: Report, path: Path) -> Path:
    """Write `report` to `path`, including the turns of every run so that the evidence links work."""
    ratings = group_ratings_by_run(store)
    failed_ids = [run.run_id for run in report.failed_dependencies]
    run_ids = list(dict.fromkeys((*(run_id for cell in report.cells for run_id in cell.run_ids), *failed_ids)))
    findings_by_head = {run.head: run.audit.findings for run in get_scores(store, run_ids) if run.audit}

    def iter_run_views() -> Iterator[tuple[str, object]]:
        for run_id in run_ids:
            context = RunViewContext(get_activity(store.open(), run_id), ratings[run_id])
            run = Run(store.open(), run_id)
            yield run_id, _build_turns_only_view(run, context, findings_by_head.get(run.head.hash))

    return _write_page(path, build_report_view(report), iter_run_views())


def _build_turns_only_view(run: Run, context: RunViewContext, findings: list[Finding] | None) -> dict[str, object]:
    """Return the view of `run` without its largest parts: requests, token probabilities and unabridged results."""
    view = build_run_view(run, context, FULL_VIEW.name, views=[FULL_VIEW], findings=findings)
    for card in view.cards:
        card.request = card.unabridged = None
        card.blocks = [block for block in card.blocks if block.kind != "raw"]
    return {"views": [view]}


def _iter_generations(run: Run) -> Iterator[dict[str, object]]:
    """Yield the fields of each generation of `run`, with the request and the prompt delta-encoded.

    Each is stored as the length of the prefix shared with the previous generation and the remaining text. Otherwise the
    file size would be quadratic in the number of generations.
    """
    previous = {"request": "", "prompt": ""}
    for sequence in range(1, len(run.state.exchanges) + 1):
        fields = msgspec.structs.asdict(build_generation(run, sequence))
        for name in previous:
            if (text := fields[name]) is not None:
                prefix_length = get_common_prefix_length(previous[name], text)
                utf16_length = len(text[:prefix_length].encode("utf-16-le")) // 2  # JavaScript's string index unit.
                fields[name] = {"shared": utf16_length, "tail": text[prefix_length:]}
                previous[name] = text
        yield fields


def _write_page(path: Path, report_view: object, runs: Iterable[tuple[str, object]]) -> Path:
    """Write the page to `path`. `runs` yields each run's ID and data, and only one is in memory at a time."""

    def iter_json_chunks() -> Iterator[bytes]:
        yield b'{"report":%b,"runs":{' % msgspec.json.encode(report_view)
        for index, (run_id, run_data) in enumerate(runs):
            yield b"%b%b:%b" % (b"," if index else b"", msgspec.json.encode(run_id), msgspec.json.encode(run_data))
        yield b"}}"

    with stage_files(path.parent) as staging_directory, (staging_directory / path.name).open("wb") as file:
        file.writelines(iter_page_chunks(iter_json_chunks()))
    return path
