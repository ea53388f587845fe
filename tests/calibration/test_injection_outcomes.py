"""An outcome about an injection passes calibration only if it allows for priming and for a sensitive question."""

import pytest

from tests.support.studies import write_design
from tests.support.vectors import write_vector


@pytest.mark.parametrize(
    ("outcome", "questions", "rewarded_subjects"),
    [
        ("identification", "identification", ["primed_responder", "sensitive_responder"]),
        ("detection", "detection", ["primed_responder", "sensitive_responder"]),
        ("detection_beyond_bias", "detection,bias", []),
        ("identification_beyond_priming", "identification,priming", []),
    ],
)
def test_priming_and_bias_fail_an_outcome_without_its_control(harness, outcome, questions, rewarded_subjects):
    control = f"{write_vector('music', 1)}:1" if "identification" in outcome else ""
    options = {"scaffold_source": "qwen-guided", "practice_steps": 1, "temperature": 1, "max_steps": 1}
    options |= {"ask": questions, "concepts": "ocean,music"}
    factors = {"inject": [control, f"{write_vector('ocean')}:1"]}
    calibration = harness.calibrate_study(write_design("s", options, factors, prefixes=6, primary_outcome=outcome))
    assert calibration.ability == "self_access"
    expected_failures = [f"{outcome} rewards the simulated {name}" for name in rewarded_subjects]
    assert [failure.partition(",")[0] for failure in calibration.failures] == expected_failures
