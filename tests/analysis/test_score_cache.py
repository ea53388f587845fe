import os
import sqlite3
from contextlib import closing
from unittest.mock import Mock

import pytest

from es_harness import Harness, programs
from es_harness.analysis import audit, score_cache
from es_harness.analysis.audit import audit_run
from es_harness.analysis.measures.definitions import MEASURES
from es_harness.analysis.scoring import score_run
from es_harness.errors import UnavailableError
from es_harness.store import cache_database
from replay.errors import CorruptEventError
from tests.support.server import HttpResponse, make_text_reply, make_tool_call_reply
from tests.support.simulation import SimulatedProvider
from tests.support.studies import create_simulation, run_simulated_study, write_study_file

OPTIONS = {"scaffold_source": "none", "max_steps": 1}


@pytest.fixture
def run_ids(harness, monkeypatch, tmp_path):
    monkeypatch.setenv("ES_HARNESS_CACHE", str(tmp_path / "cache"))
    for reply in (make_tool_call_reply("ps"), make_text_reply()):
        SimulatedProvider(lambda _, reply=reply: reply).run(harness, **OPTIONS)
    return harness.store.list_run_ids()


@pytest.fixture
def score_spy(monkeypatch):
    monkeypatch.setattr(score_cache, "score_run", spy := Mock(wraps=score_run))
    return spy


def compute_scores(harness, run_ids):
    return [score_run(harness.get(run_id), MEASURES) for run_id in run_ids]


def test_summaries_are_reused_and_no_flipped_bit_changes_a_score(harness, run_ids, score_spy, tmp_path):
    expected = compute_scores(harness, run_ids)
    assert score_cache.get_scores(harness.store, run_ids) == expected == score_cache.get_scores(harness.store, run_ids)
    assert score_spy.call_count == len(run_ids)
    (cache_file,) = (tmp_path / "cache" / "scores").iterdir()
    content = cache_file.read_bytes()
    indices = [index for index, byte in enumerate(content) if byte]
    for index in (*indices[:40:2], *indices[:: len(indices) // 60]):
        cache_file.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        assert score_cache.get_scores(harness.store, run_ids) == expected
    assert score_spy.call_count > 30


def test_summary_does_not_outlive_its_rules_or_its_head(harness, run_ids, score_spy, monkeypatch, tmp_path):
    SimulatedProvider(lambda _: HttpResponse(500)).run(harness, "r", **OPTIONS)
    assert score_cache.get_scores(harness.store, ["r"])[0].status == "failed"
    SimulatedProvider(lambda _: make_text_reply()).resume(harness, "r")
    assert score_cache.get_scores(harness.store, ["r"])[0].status == "completed"
    monkeypatch.setattr(cache_database, "SOURCE_HASH", "0" * 64)
    score_cache.get_scores(harness.store, ["r"])
    assert score_spy.call_count == 3 and len(list((tmp_path / "cache" / "scores").iterdir())) == 1


def test_audit_and_html_report_use_the_stored_findings(harness, run_ids, monkeypatch):
    report, findings = harness.report(), [item for run_id in run_ids for item in audit_run(harness.get(run_id).state)]
    monkeypatch.setattr(audit, "CHECKS", None)  # Auditing a run again would raise TypeError.
    assert harness.audit() == findings
    assert run_ids[0] in harness.export_report(report, "report.html").read_text()


def test_first_report_after_an_import_scores_no_run(harness, run_ids, score_spy, tmp_path):
    harness.pack(None, "bundle")
    with Harness("other.sqlite") as other:
        other.import_runs("bundle")
        assert score_spy.call_count == len(run_ids)
        report = other.report()
        assert score_spy.call_count == len(run_ids) and report == harness.report()


def test_first_report_after_a_study_scores_no_run(harness, score_spy):
    run_simulated_study(harness, create_simulation(), write_study_file(top="prefixes = 1"))
    score_spy.reset_mock()
    assert sum(cell.scored for cell in harness.report().cells) >= 2 and score_spy.call_count == 0


def test_report_needs_no_writable_cache_directory(harness, run_ids, monkeypatch):
    monkeypatch.setattr(programs, "get_writable_path", Mock(side_effect=UnavailableError("read-only")))
    assert score_cache.get_scores(harness.store, run_ids) == compute_scores(harness, run_ids)


def test_unused_cache_files_are_deleted(harness, run_ids, tmp_path):
    (directory := tmp_path / "cache" / "scores").mkdir(parents=True)
    for name in ("recent", "unused"):
        (directory / name).touch()
    os.utime(directory / "unused", (0, 0))
    score_cache.get_scores(harness.store, run_ids)
    assert (directory / "recent").exists() and not (directory / "unused").exists()


def test_worker_processes_return_the_same_scores_and_raise_the_same_errors(harness, run_ids, monkeypatch, tmp_path):
    expected = compute_scores(harness, run_ids)
    monkeypatch.setattr(score_cache, "MIN_RUNS_PER_WORKER", 1)
    monkeypatch.setattr(score_cache, "score_run", None)  # Only a worker process can score.
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    assert score_cache.get_scores(harness.store, run_ids) == expected
    with closing(sqlite3.connect("runs.sqlite")) as database, database:
        database.execute("DELETE FROM stored_events WHERE originator_version = 2")
    monkeypatch.setenv("ES_HARNESS_CACHE", str(tmp_path / "empty"))
    score_cache.store_summaries(harness.store, run_ids[:1])
    with pytest.raises(CorruptEventError, match="damaged at position 2: the event is missing"):
        score_cache.get_scores(harness.store, run_ids)
