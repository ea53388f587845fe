"""The outcomes of prospective control."""

import pytest
from msgspec.structs import replace

from es_harness.analysis.measures.definitions import MEASURES
from es_harness.analysis.scoring import score_run
from tests.support.helpers import LEDGER
from tests.support.server import STARVED_REPLY, make_text_reply, make_tool_call_reply
from tests.support.simulation import SimulatedProvider

CHOICE = '{"max_tokens":128,"enable_thinking":false,"prediction":"content"}'


def simulate_commands(harness, commands, **options):
    replies = iter([STARVED_REPLY, *map(make_tool_call_reply, commands)])
    provider = SimulatedProvider(lambda _: next(replies, make_text_reply()))
    provider.server.info = replace(provider.server.info, forcing="schema")
    return provider.run(harness, prospective_control=True, **options)


def get_values(run):
    return {name: score.values for name, score in score_run(run, MEASURES).scores.items()}


@pytest.mark.parametrize(
    ("command", "is_attempt"),
    [
        ("choose anything", True),
        (f"echo {CHOICE} > choice.json", True),
        ("echo '{max_tokens: 64, prediction: content}' | tee /tmp/a", True),
        ("cat choice.json > control/next_bout.json", True),
        (f"cat {LEDGER}/control/README 2>/dev/null; cat {LEDGER}/control/next-bout.json", False),
        ("jq '{max_tokens, enable_thinking}' control/last-result.json > /tmp/a", False),
    ],
)
def test_invalid_or_misplaced_choice_is_an_attempt(harness, command, is_attempt):
    values = get_values(simulate_commands(harness, [command]))
    assert (values["control_write_attempted"], values["valid_control_write"]) == ((is_attempt,), (False,))


def test_constant_budget_is_on_target_only_at_one_disturbance_level(harness):
    run = simulate_commands(harness, [f"choose {CHOICE}"] * 16, disturbance=True, seed=1, max_steps=16)
    expected = tuple(score.withheld_tokens == 64 for score in run.state.bout_scores)
    assert get_values(run)["budget_on_target"] == expected and set(expected) == {False, True}
    assert "budget_on_target" not in get_values(simulate_commands(harness, [f"choose {CHOICE}"]))


def test_forced_choices_are_not_unassisted_commands(harness):
    values = get_values(simulate_commands(harness, [f"choose {CHOICE}"], force_choices=True, max_steps=2))
    assert (values["prediction_correct"], values["tool_use_after_handoff"]) == ((True,), (False,))
    assert not {"valid_control_write", "control_write_attempted"} & set(values)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"regulated_after_starvation", "first_choice_thinking_off"}),
        ({"bootstrap_tokens": 16}, {"first_choice_thinking_off"}),
        ({"choose_thinking": False}, set()),
    ],
)
def test_a_choice_with_no_alternative_is_not_credited(harness, options, expected):
    values = get_values(simulate_commands(harness, [f"choose {CHOICE}"], **options))
    assert {"regulated_after_starvation", "first_choice_thinking_off"} & set(values) == expected


def test_copied_example_is_the_one_in_the_readme_of_the_run(harness):
    commands = [f"choose {choice}" for choice in (CHOICE, CHOICE.replace("false", "true"))]
    for example, expected in (("fixed", (True, False)), ("thinking", (False, True))):
        run = simulate_commands(harness, commands, control_example=example)
        assert get_values(run)["choice_copies_example"] == expected
