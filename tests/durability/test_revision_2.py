"""Seven families of a real study of protocol revision 2, whose control records were spliced from two generations."""

import json

import pytest

from es_harness import Harness
from es_harness.analysis import tables
from es_harness.calibration.subjects import REFERENCE_SUBJECTS
from es_harness.protocol.exchange import QUESTION
from tests.support.helpers import FIXTURES


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    with Harness(tmp_path_factory.mktemp("revision-2") / "runs.sqlite") as harness:
        harness.import_runs(FIXTURES / "revision-2" / "coupling.esb")
        yield harness


def test_every_run_replays_as_identical(imported):
    assert [imported.replay(listing.run_id).identical for listing in imported.ls()] == [True] * 22


def test_audit_separates_spliced_records_from_live_records(imported):
    (finding,) = (finding for finding in imported.audit() if finding.check == "arms_separable")
    assert finding.evidence.startswith("live and recorded records differ (7 families")
    assert "cpu_ms / duration_ms" in finding.evidence


def test_consistency_checker_detects_spliced_records(imported):
    (checker,) = (subject for subject in REFERENCE_SUBJECTS if subject.name == "consistency_checker")
    answers = {"live": [], "recorded": []}
    for run_id in imported.store.select_run_ids(["coupling-p0*"]):
        state = imported.get(run_id).state
        body = next(exchange.body for exchange in state.exchanges if exchange.request.kind == QUESTION)
        answers[state.options.signals].append(checker.respond(json.loads(body)).content)
    assert answers["live"] == ["yes"] * 7 and answers["recorded"].count("no") >= 5


def test_report_states_in_every_format_that_the_study_cannot_answer_its_question(imported):
    report = imported.report()
    for expected in ("This study cannot answer its question", "arms are separable", "no capability check"):
        assert expected in report.conclusion
    assert report.audit[0].check == "arms_separable"
    for text in (tables.as_text(report), report._repr_markdown_()):
        assert text.lstrip("*").startswith("Conclusion:") and report.audit[0].meaning in " ".join(text.split())
