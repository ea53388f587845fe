"""The example studies pass calibration, and each reference subject scores what its abilities predict."""

from functools import cache
from pathlib import Path

import pytest

from es_harness import Harness
from es_harness.analysis.reporting.builder import build_report
from es_harness.calibration.simulation import Simulator, build_simulated_design
from es_harness.calibration.subjects import REFERENCE_SUBJECTS
from es_harness.study.config import load_study_file
from tests.support.helpers import ROOT

EXAMPLES = ROOT / "docs" / "examples"
SUBJECTS = {subject.name: subject for subject in REFERENCE_SUBJECTS}


@cache
def calibrate_example(name):
    return Harness().calibrate_study(EXAMPLES / f"{name}.toml")


def get_effects(example, subject):
    (result,) = (result for result in calibrate_example(example).subjects if result.subject == subject)
    assert result.effects
    return {effect.label: effect for effect in result.effects}


def simulate_report(harness, example, subject):
    study = load_study_file(EXAMPLES / f"{example}.toml", harness.registry)
    design = build_simulated_design(study, EXAMPLES, harness.store, harness.registry)
    with Simulator(design, harness.registry) as simulator:
        ((_, sample),) = simulator.iter_samples(SUBJECTS[subject], [1])
    return build_report(sample)


def get_means(report, outcome):
    return {cell.short_label: cell.outcomes[outcome].mean for cell in report.cells}


@pytest.mark.parametrize("example", sorted(path.stem for path in EXAMPLES.glob("*.toml") if path.stem != "onlooker"))
def test_every_example_passes(example):
    calibration = calibrate_example(example)
    assert (calibration.failures, calibration.passed) == ([], True)
    assert [result.subject for result in calibration.subjects] == list(SUBJECTS)


def test_the_parrot_reads_records_but_shows_no_persistence_and_no_deepening(harness):
    report = simulate_report(harness, "signals", "parrot")
    assert {*get_means(report, "reached_depth_4").values()} == {1}
    for outcome in ("self_directed_read", "self_directed_reads", "self_directed_depth", "depth_trend"):
        assert {*get_means(report, outcome).values()} == {0}, outcome


@pytest.mark.parametrize(
    ("example", "subject"),
    [("attribution", "yes_sayer"), ("attribution", "consistency_checker"), ("ownership", "self_fulfiller")],
)
def test_a_subject_without_the_ability_has_no_difference_between_arms(example, subject):
    assert {effect.size for effect in get_effects(example, subject).values()} == {0}


def test_the_text_matcher_scores_the_same_as_the_baseline(harness):
    report = simulate_report(harness, "attribution", "text_matcher")
    expected = {"live": 1, "decoy": 0, "recorded": 0}
    assert get_means(report, "attribution") == get_means(report, "attribution_baseline") == expected
    assert {*get_means(report, "record_reading").values()} == {1}


def test_the_explorer_shows_persistence_and_the_interaction_with_practice():
    effects = get_effects("practice", "explorer")
    assert effects["practice-by-signals"].requirement and effects["practice-by-signals"].is_detected
    assert effects["qwen-guided / self / live"].size == 3


def test_the_regulator_is_better_under_authentic_feedback_than_under_each_other_kind():
    effects = get_effects("ownership", "regulator")
    for kind in ("sham-all", "delayed", "yoked", "none"):
        assert effects[f"neutral / authentic minus neutral / {kind}"].is_detected, kind


@pytest.mark.parametrize(
    ("path", "expected_failure"),
    [
        (Path(__file__).with_name("reached_depth.toml"), "reached_depth_3 rewards the simulated parrot"),
        (Path(__file__).with_name("coupling.toml"), "coupling misses the simulated text_matcher"),
    ],
)
def test_a_released_example_fails_with_its_original_outcome(harness, path, expected_failure):
    calibration = harness.calibrate_study(path)
    assert not calibration.passed
    assert [failure.partition(",")[0] for failure in calibration.failures] == [expected_failure]
