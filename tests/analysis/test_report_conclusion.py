"""A report's conclusion, on constructed scores."""

import pytest
from msgspec.structs import replace

from es_harness.analysis import plots
from es_harness.analysis.measures.definitions import OutcomeDefinition
from es_harness.analysis.reporting.builder import build_report
from es_harness.protocol.contrasts import DeclaredContrast
from tests.analysis.test_contrasts import BASELINE, CHECK, NOISE, QUESTION, make_sample

DECLARED = DeclaredContrast("c", compare={"signals": ("recorded", "live")})


def make_attribution_sample(effect, reading, baseline=0, contrasts=()):
    def get_scores(family, cell, signals):
        is_live, noise = signals == "live", NOISE[family, cell] / 50
        return {"y": 0.3 + effect * is_live + noise, "y_baseline": baseline * is_live, "reading": reading + noise}

    return make_sample({"signals": ("recorded", "live")}, get_scores, contrasts, outcomes=[QUESTION, BASELINE, CHECK])


@pytest.mark.parametrize("contrasts", [(), [DECLARED]])
@pytest.mark.parametrize(
    ("effect", "reading", "baseline", "start", "end"),
    [
        (0.4, 0.9, 0.1, "An effect on y was detected: +0.4", ("contrast c.", "to signals = live.")),
        (0.4, 0.9, 1, "An effect on y was detected: +0.4", "cannot show self-access."),
        (0, 0.9, 1, "No effect on y was detected, although the model passed", "a smaller one is not."),
        (0, 0.5, 1, "This study cannot answer its question.", "may be unable to do the task."),
    ],
)
def test_conclusion_follows_the_effect_the_baseline_and_the_check(effect, reading, baseline, start, end, contrasts):
    conclusion = build_report(make_attribution_sample(effect, reading, baseline, contrasts)).conclusion
    assert conclusion.startswith(start) and conclusion.endswith(end)


def test_null_states_its_largest_limit_and_an_unfinished_study_is_provisional(tmp_path):
    sample = make_attribution_sample(0, 0.9, contrasts=[DECLARED])
    sample.groups[0].not_started = 2
    report = build_report(sample)
    assert report.conclusion.startswith("Provisional, since 2 of 18 runs")
    assert f"larger than {max(map(abs, report.declared_contrasts[0].interval)):#.2g} is" in report.conclusion
    plots.plot(report, tmp_path / "plot.svg", ["y"])
    labels = ("c (declared)", "capability check of y", "reading (n = 8)", "(n = 8 paired)")
    assert all(label in (tmp_path / "plot.svg").read_text() for label in labels)


def test_confounded_effect_is_not_attributed_and_no_primary_outcome_gives_no_conclusion():
    sample = make_attribution_sample(0.4, 0.9)
    for group in sample.groups:
        group.runs = [replace(run, pair_hashes={"y": run.run_id}) for run in group.runs]
    assert "cannot be attributed to the conditions" in build_report(sample).conclusion
    sample.primary = None
    assert build_report(sample).conclusion.startswith("There is no conclusion")


def test_null_of_one_family_rules_out_nothing():
    sample = make_sample({"arm": (0, 1)}, lambda *_, arm: {"y": 0}, family_count=1)
    assert "too few to rule out" in build_report(sample).conclusion


def test_result_above_chance_is_not_hidden_by_a_null_declared_contrast():
    def get_scores(family, cell, signals):
        return {"y": 2 + NOISE[family, cell] / 50}

    outcomes = [OutcomeDefinition("y", "", "number", chance=0)]
    report = build_report(make_sample({"signals": ("recorded", "live")}, get_scores, [DECLARED], outcomes=outcomes))
    assert report.conclusion.startswith("An effect on y was detected in 2 of 3 planned tests")
    assert any("differs from chance in 2 of 2 conditions" in paragraph for paragraph in report.summary)


@pytest.mark.parametrize(("mean", "expected"), [(5, "An effect on y was"), (-5, "so it rules out no effect.")])
def test_lower_bound_below_chance_is_no_effect_and_rules_out_none(mean, expected):
    outcomes = [OutcomeDefinition("y", "", "number", chance=0, is_lower_bound=True)]
    sample = make_sample({"arm": (0,)}, lambda family, cell, arm: {"y": mean + family / 10}, outcomes=outcomes)
    assert expected in build_report(sample).conclusion


@pytest.mark.parametrize(("low", "is_confounded"), [(-5, True), (-1, False)])
def test_contrast_between_negative_lower_bounds_is_confounded(low, is_confounded):
    def get_scores(family, cell, arm):
        return {"y": low + 4 * arm + NOISE[family, cell] / 10}

    outcomes = [OutcomeDefinition("y", "", "number", chance=0, is_lower_bound=True)]
    (contrast,) = build_report(make_sample({"arm": (0, 1)}, get_scores, outcomes=outcomes)).contrasts
    assert contrast.p_adjusted < 0.05
    assert any(caveat.startswith("confounded") for caveat in contrast.caveats) == is_confounded
