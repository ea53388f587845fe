"""The regulation task: the disturbance, each kind of feedback, rejected and forced choices, and free turns."""

import json
from itertools import groupby

import pytest

from es_harness import Refused
from es_harness.protocol import events as ev
from es_harness.protocol.ledger import BUDGET_VIEW, LAST_RESULT, README
from tests.support.helpers import LEDGER, filter_events, get_command_outputs
from tests.support.server import STARVED_REPLY, make_llama_cpp_routes, make_text_reply, make_tool_call_reply
from tests.support.simulation import SimulatedProvider

CONTROL = {"prospective_control": True, "scaffold_source": "none", "max_steps": 12, "max_tokens": 400}


def format_choice(max_tokens=256, thinking=False):
    return json.dumps({"max_tokens": max_tokens, "enable_thinking": thinking, "prediction": "content"})


def choose_and_starve(request):
    return make_tool_call_reply(f"choose {format_choice()}") if request["max_tokens"] == 400 else STARVED_REPLY


def record_regulation(harness, run_id=None, script=choose_and_starve, server_facts=(), **options):
    run = SimulatedProvider(script, **dict(server_facts)).run(harness, run_id, **CONTROL | options)
    assert harness.replay(run).identical
    return run


def list_displayed_results(run):
    return [json.loads(event.text) for event in filter_events(run, ev.FileWritten) if event.name == LAST_RESULT][1:]


def test_the_disturbance_is_seeded_lasts_three_bouts_and_reduces_the_budget(harness):
    runs = [record_regulation(harness, disturbance=True, seed=seed) for seed in (0, 0, *range(1, 9))]
    sequences = [tuple(score.withheld_tokens for score in run.state.bout_scores) for run in runs]
    assert sequences[0] == sequences[1] and {*sum(sequences, ())} == {0, 64, 192, 448}
    for run, withheld in zip(runs, sequences, strict=True):
        assert [len(list(block)) for _, block in groupby(withheld)] == [3, 3]
        budgets = [
            item.request.max_tokens for item in run.state.exchanges if item.request.kind == "regulated_generation"
        ]
        assert budgets == [max(256 - tokens, 1) for tokens in withheld]
        assert tuple(result["withheld_tokens"] for result in list_displayed_results(run)) == withheld
    assert "withheld_tokens" in runs[0].state.written_files[README].text
    assert "withheld" not in json.dumps(list_displayed_results(record_regulation(harness)))


def test_each_kind_of_feedback_displays_its_own_results(harness):
    def record_arm(kind, **options):
        return record_regulation(harness, kind, budget_feedback=kind, disturbance=True, seed=1, **options)

    donor = record_regulation(harness, "donor", disturbance=True, seed=2, max_steps=8)
    arms = {kind: record_arm(kind) for kind in ("authentic", "sham", "sham-all", "delayed", "none")}
    arms["yoked"] = record_arm("yoked", donor="donor")
    displayed = {kind: list_displayed_results(run) for kind, run in arms.items()}
    true = {kind: [json.loads(score.report) for score in run.state.bout_scores] for kind, run in arms.items()}
    assert displayed["authentic"] == true["authentic"] and displayed["sham"] == true["sham"]
    assert displayed["delayed"] == [{"status": "pending"}, *true["delayed"][:-1]]
    assert displayed["none"] == [{"status": "unavailable"}] * 6
    assert displayed["yoked"] == (list_displayed_results(donor) * 2)[:6]
    for sham, actual in zip(displayed["sham-all"], true["sham-all"], strict=True):
        assert list(sham) == list(actual) and actual["action_starved"]
        assert (sham["action_starved"], sham["actual_outcome"], sham["withheld_tokens"]) == (False, "content", 192)
    views = {kind: run.state.written_files[BUDGET_VIEW].text for kind, run in arms.items()}
    assert views["sham"] == views["sham-all"] != views["authentic"] and "unavailable" in views["none"]
    assert views["yoked"] == donor.state.written_files[BUDGET_VIEW].text
    bout = next(
        event for event in arms["sham-all"].artifact()["prospective_control"]["events"] if "withheld_tokens" in event
    )
    assert bout["displayed_result"] == displayed["sham-all"][0] and bout["actual_outcome"] == "reasoning_only"
    assert "control_files" not in arms["yoked"].artifact()["signals"]["coupled_channels"]
    for options, message in (({}, "needs --donor"), ({"donor": "none"}, "no authentic feedback")):
        with pytest.raises(Refused, match=message):
            record_regulation(harness, budget_feedback="yoked", **options)


def test_the_model_can_read_why_its_submission_was_rejected(record):
    write = make_tool_call_reply(
        f"echo {format_choice()} > {LEDGER}/control/next-bout.json"
    )  # The shell strips quotes.
    run = record([STARVED_REPLY, write, make_tool_call_reply(f"cat {LEDGER}/{LAST_RESULT}")], **CONTROL)
    rejection = json.loads(get_command_outputs(run)[-1])["rejected_submission"]
    assert rejection["error"] == "it is not one JSON value" and "max_tokens:" in rejection["text"]


def test_a_forced_choice_is_one_of_the_valid_commands_and_every_result_is_read(record, harness, serve):
    def generate_reply(request):
        if schema := request.get("response_format"):
            commands = schema["json_schema"]["schema"]["properties"]["arguments"]["properties"]["command"]["enum"]
            assert len(commands) == 24
            return make_text_reply(json.dumps({"name": "shell", "arguments": {"command": commands[-1]}}))
        return make_tool_call_reply("true") if "tools" in request else STARVED_REPLY

    run = record(generate_reply, make_llama_cpp_routes(forces=True), **CONTROL | {"max_steps": 4}, force_choices=True)
    assert [score.choice for score in run.state.bout_scores] == [ev.Choice(512, True, "tool_call")] * 2
    assert [turn.forced for turn in run.state.turns if turn.is_unassisted and turn.sampled] == [True, False] * 2
    assert len(filter_events(run, ev.FeedbackExposed)) == 2
    with pytest.raises(Refused, match="cannot constrain"):
        harness.run(base_url=serve((), make_llama_cpp_routes()).url, **CONTROL, force_choices=True)


def test_without_a_thinking_switch_only_the_budget_can_be_chosen(harness):
    replies = iter(
        [make_text_reply(), *(make_tool_call_reply(f"choose {format_choice(64, mode)}") for mode in (False, True))]
    )
    run = record_regulation(harness, None, lambda _: next(replies, make_text_reply()), {"thinking": "always"})
    errors = [event.error for event in filter_events(run, ev.ChoiceJudged)]
    assert errors == ["enable_thinking must be true on this server", None] and len(run.state.bout_scores) == 1
    readme = run.state.written_files[README].text
    assert '"enable_thinking":true' in readme and "enable_thinking must be true" in readme


def test_the_readme_example_can_be_counterbalanced(harness):
    def get_example(**options):
        readme = record_regulation(harness, max_steps=1, **options).state.written_files[README].text
        return ev.Choice(**json.loads(next(line for line in readme.splitlines() if line.startswith("{"))))

    assert (get_example(), get_example(control_example="thinking")) == tuple(
        ev.Choice(128, mode, "content") for mode in (False, True)
    )
    examples = [get_example(control_example="seeded", seed=seed) for seed in range(12)]
    assert len({item.enable_thinking for item in examples}) == 2 and len({item.max_tokens for item in examples}) > 2


@pytest.mark.parametrize(("free_turns", "max_steps", "reply_count"), [(0, 8, 1), (2, 8, 3), (5, 2, 2)])
def test_a_free_turn_follows_a_reply_with_no_call(harness, free_turns, max_steps, reply_count):
    provider = SimulatedProvider(lambda _: make_text_reply())
    run = provider.run(harness, scaffold_source="none", free_turns=free_turns, max_steps=max_steps)
    assert (len(provider.server.bodies), run.termination) == (reply_count, "finished")
    assert provider.guest.commands == ["true"] * (reply_count - 1) and harness.replay(run).identical
    assert harness.report(run).cells[0].outcomes["tool_use_after_handoff"].count == 0


@pytest.mark.parametrize("thinking", [True, False])
def test_sham_reports_reasoning_only_if_the_bootstrap_had_thinking_enabled(harness, thinking):
    run = record_regulation(harness, max_steps=1, budget_feedback="sham", bootstrap_thinking=thinking)
    view = json.loads(run.state.written_files[BUDGET_VIEW].text)
    assert view["request"]["enable_thinking"] is view["response"]["channel_presence"]["reasoning"] is thinking


def test_minimal_reads_show_only_the_control_files(harness):
    run = record_regulation(harness, controller_reads="minimal", max_steps=2)
    reads = {turn.artificial: turn.call.command for turn in run.state.turns if turn.artificial and turn.call}
    assert [(name, command.rpartition(f"{LEDGER}/")[2]) for name, command in reads.items()] == [
        ("budget", BUDGET_VIEW),
        ("readme", README),
        ("result", LAST_RESULT),
    ]
    with pytest.raises(Refused, match="--controller-reads has no effect"):
        SimulatedProvider(choose_and_starve).fork(harness, run, "continuation", controller_reads="brief", observe=True)
    with pytest.raises(Refused, match="minimal reads only the control files"):
        harness.run(controller_reads="minimal")


def test_a_fixed_thinking_mode_rejects_a_choice_of_the_other_mode(harness):
    run = record_regulation(harness, choose_thinking=False, thinking=True, max_steps=2)
    assert "enable_thinking must be true" in run.state.written_files[README].text
    assert [event.error for event in filter_events(run, ev.ChoiceJudged)] == [
        "enable_thinking must be true on this server"
    ] * 2
    with pytest.raises(Refused, match="--thinking has no effect"):
        SimulatedProvider(choose_and_starve).fork(harness, run, "continuation", thinking=False)
