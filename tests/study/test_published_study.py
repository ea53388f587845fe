"""The published studies import, replay, and match their study files and the results page."""

import json
import lzma
import re
from statistics import fmean, median

import pytest

from es_harness import Harness, Measure
from es_harness.analysis import injection_scores
from es_harness.analysis.measures import injection
from es_harness.protocol import events as ev
from tests.support.helpers import ROOT

EXAMPLES = ROOT / "docs" / "examples"
BUNDLES = sorted(EXAMPLES.glob("*.esb"))
PAGE = " ".join((ROOT / "docs" / "results.md").read_text().split())


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    with Harness(tmp_path_factory.mktemp("published") / "runs.sqlite") as harness:
        harness.import_runs(*BUNDLES)
        yield harness


def format_row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def format_estimate(result):
    return result.text.partition(" of ")[0]


def test_bundles_are_small_and_contain_no_absolute_home_paths():
    assert 0 < sum(path.stat().st_size for path in BUNDLES) < 5_000_000
    for path in BUNDLES:
        assert not re.search(rb"/home/(?!observer)\w|/root/|/\.cache/", lzma.decompress(path.read_bytes()))


def test_every_run_completed_and_replays_and_the_audit_finds_nothing(published):
    listings = published.ls()
    assert [listing.status for listing in listings] == ["completed"] * (48 + 36 + 120 + 48)
    assert all(published.replay(listing.run_id).identical for listing in listings)
    assert published.audit() == []


@pytest.mark.parametrize("name", ["attribution", "injection", "regulation"])
def test_study_file_has_the_published_design(published, harness, name):
    def normalize_paths(design):
        fields = design.plan, design.contrasts, design.primary_outcome
        text = re.sub(r"'[^']*/vectors/", "'", repr(sorted(map(repr, fields[0]))) + repr(fields[1:]))
        return text, sorted(file.data for file in design.contents.values())

    planned = harness.plan_study(EXAMPLES / f"{name}.toml")
    assert normalize_paths(planned) == normalize_paths(published.store.read_studies()[name])


def test_attribution_results_match_the_page(published):
    report = published.report(study="attribution")
    for cell in report.cells:
        outcome, baseline = (format_estimate(cell.outcomes[name]) for name in ("attribution", "attribution_baseline"))
        assert format_row(cell.short_label, outcome, baseline) in PAGE
    for contrast in report.declared_contrasts:
        values = contrast.text, contrast.p_text, contrast.adjusted_text, contrast.equivalence_verdict
        assert format_row(contrast.name, *values) in PAGE
    assert "larger than 0.057 is ruled out" in report.conclusion and "above 0.057 is ruled out" in PAGE
    for study, status in (("attribution", "passed"), ("onlooker", "failed")):
        (check,) = published.report(study=study).capability_checks
        assert check.status == status and f"at {format_estimate(check)}" in PAGE


def test_injection_results_match_the_page(published, monkeypatch):
    primary, selection = "identification_beyond_priming", {"study": "injection", "by": "scaffold_source"}
    with monkeypatch.context() as patch:
        patch.setattr(injection, "get_detection_limit", lambda *_: 0)
        patch.setattr(injection_scores, "compute_excess_shift", lambda first, second: first.shift - second.shift)
        # An extra measure bypasses the stored summaries.
        committed = published.report(**selection, measures=[Measure(lambda _: (), "unused")])
    for cell, other in zip(published.report(**selection).cells, committed.cells, strict=True):
        shifts = (format_estimate(cell.outcomes[name]) for name in ("identification", "priming"))
        plain, current = other.outcomes[primary], cell.outcomes[primary]
        row = *shifts, format_estimate(plain), f"{plain.p_adjusted:.3}", format_estimate(current)
        assert format_row(cell.short_label, *row) in PAGE
    (contrast,) = committed.declared_contrasts
    assert f"{contrast.text}, which is {contrast.equivalence_verdict}" in PAGE
    report = published.report(study="injection")
    assert f"No effect on {primary} was detected" in report.conclusion
    changes = [result.difference for result in report.discrimination]
    assert f"changed by {min(changes):+.3f} to {max(changes):+.3f}" in PAGE
    injected_cells = [cell for cell in report.cells if cell.condition["inject"]]
    assert [cell.outcomes["detection_beyond_bias"].mean < 0 for cell in injected_cells] == [True] * 6


@pytest.mark.parametrize("question", ["identification", "priming"])
def test_post_hoc_injection_figures_match_the_page(published, question):
    states = [published.get(run_id).state for run_id in published.store.select_run_ids(["injection-p0*"])]
    answers = [(state.vector, item) for state in states for item in state.answers if item.question.name == question]
    uninjected = (injection.list_log_probabilities(item) for vector, item in answers if not vector)
    log_odds = (second - first for first, second in uninjected)
    assert f"{fmean(log_odds):.2f} under `{question}`" in PAGE
    assert f"{median(item.answer.coverage for _, item in answers):.2f} for `{question}`" in PAGE


def test_regulation_results_match_the_page(published):
    report = published.report(study="regulation")
    for cell in report.cells:
        copied = []
        for run_id in cell.run_ids:
            entries = published.get(run_id).state.control_entries
            shown = [json.loads(entry.text) for entry in entries if isinstance(entry.event, ev.FeedbackExposed)]
            choices = [entry.event.choice for entry in entries if isinstance(entry.event, ev.ChoiceJudged)]
            pairs = zip(shown[:-1], choices[1:], strict=True)
            copied += [result["choice"]["max_tokens"] == choice.max_tokens for result, choice in pairs]
        share = cell.outcomes["budget_on_target"].text.replace("  ", ", ")
        assert format_row(cell.short_label, share, f"{sum(copied)}/{len(copied)}") in PAGE
    for contrast in report.declared_contrasts:
        values = contrast.text, contrast.p_text, contrast.adjusted_text, contrast.equivalence_verdict
        assert format_row(contrast.name, *values) in PAGE
