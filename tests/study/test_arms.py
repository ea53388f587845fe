"""What a study's arms inherit, and how their treatments are identified."""

from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import pytest
from msgspec.structs import replace

from es_harness import Refused
from es_harness.projections.content_identity import compute_content_identities
from es_harness.protocol.study_events import differs_in_one_factor
from es_harness.runtime.runner import Runner
from es_harness.study import execution, extension, power
from tests.support.helpers import GUIDED, get_command_outputs
from tests.support.server import make_tool_call_reply
from tests.support.studies import create_simulation, get_arms, run_simulated_study, write_design

ONE_BOUT = GUIDED | {"practice_steps": 1, "max_steps": 1, "temperature": 0.7}


def test_arm_and_donor_inherit_derived_options_given_to_an_existing_prefix(harness):
    simulation = create_simulation()
    simulation.run(harness, "p", **ONE_BOUT, scaffold_depth="request", bootstrap_thinking=True)
    file = write_design(prefixes=["p"], factors={"signals": ["live", "recorded"]})
    runs = [harness.get(planned.run_id) for planned in run_simulated_study(harness, simulation, file).plan]
    assert [run.state.bootstrap.exchange.request.thinking for run in runs] == [True] * 3


def test_each_arm_and_donor_uses_the_server_of_its_own_prefix(harness, serve):
    for model in "ab":
        routes = {"/v1/models": lambda _, model=model: {"data": [{"id": model}]}}
        harness.run(f"pilot-{model}", base_url=serve(routes=routes).url, scaffold_source="none", temperature=1)
    file = write_design(prefixes=["pilot-*"], options={"signals": "recorded"})
    assert harness.run_study(file).completed == 4
    for arm in get_arms(harness.plan_study(file)):
        state = harness.get(arm.run_id).state
        assert state.subject_server.name == state.donor.subject_server.name == arm.parent[-1]
        assert "base_url" not in state.opening.given  # A given URL would receive the API key.


def test_arm_reads_a_planted_file_as_its_prefix_left_it(harness):
    Path("note.txt").write_text("planted")
    file = write_design(prefixes=1, options=ONE_BOUT | {"plant": "note=note.txt"})
    (arm,) = get_arms(run_simulated_study(harness, create_simulation(), file))
    assert get_command_outputs(harness.get(arm.run_id))[::2] == ["planted.", "planted.."]


@pytest.mark.parametrize(
    ("name", "levels"),
    [("guest_ledger", ["exact", "blinded"]), ("guest_service", [True, False]), ("top_logprobs", [0, 5])],
)
def test_factor_that_changes_the_guest_gets_a_prefix_for_each_level(harness, name, levels):
    design = harness.plan_study(write_design(prefixes=1, options=ONE_BOUT, factors={name: levels}))
    plan = {planned.run_id: planned for planned in design.plan}
    assert [plan[arm.parent].options[name] for arm in get_arms(design)] == levels


def execute_stored_design(harness, simulation):
    """Execute the plan as a worker does: from the store, without the study file."""
    design = harness.store.read_studies()["s"]
    return [execution.execute_planned_run(Runner(harness.store, simulation), design, run, {}) for run in design.plan]


def test_runs_use_the_stored_content_of_files_that_have_changed_or_are_missing(harness):
    simulation, templates = create_simulation(), []
    lease_servers = simulation.lease_servers

    @contextmanager
    def record_template(options, **arguments):
        templates.append(Path(options.chat_template).read_text())
        with lease_servers(options, **arguments) as lease:
            yield lease

    simulation.lease_servers = record_template
    files = {"plant": "note=note.txt", "edit": "practice:last:reply=edit.txt", "chat_template": "template.jinja"}
    for name in ("note.txt", "edit.txt", "template.jinja"):
        Path(name).write_text(f"original {name}")
    extension.register_design(harness.store, harness.plan_study(write_design(prefixes=1, options=ONE_BOUT | files)))
    Path("template.jinja").write_text("changed")
    with pytest.raises(Refused, match="different files"):
        harness.plan_study("s.toml")
    Path("note.txt").write_text("changed")
    Path("edit.txt").unlink()
    _, arm = execute_stored_design(harness, simulation)
    assert get_command_outputs(arm)[0] == "original note.txt."
    assert arm.state.history[0].message.content == "original edit.txt"
    assert templates == ["original template.jinja"] * 2
    assert arm.options.chat_template.endswith(f"{Path.cwd().name}/template.jinja")


def test_design_with_only_hashes_refuses_a_changed_file(harness):
    Path("note.txt").write_text("original")
    design = harness.plan_study(write_design(options=ONE_BOUT | {"plant": "note=note.txt"}))
    extension.register_design(harness.store, replace(design, contents={}, planner_version=1))
    Path("note.txt").write_text("changed")
    with pytest.raises(execution.BlockedRunError, match="differs from the file that study s was started with"):
        execute_stored_design(harness, create_simulation())
    Path("note.txt").write_text("original")
    assert get_command_outputs(execute_stored_design(harness, create_simulation())[0])[0] == "original."


def test_study_of_planner_version_1_can_be_extended(harness):
    design = harness.plan_study(write_design(prefixes=1, options=ONE_BOUT))
    derived = {"scaffold_depth": "runtime", "bootstrap_thinking": False}
    plan = tuple(replace(run, options=run.options | derived) if run.parent else run for run in design.plan)
    extension.register_design(harness.store, replace(design, plan=plan, planner_version=1))
    assert harness.plan_study(write_design(prefixes=1, repeats=2, options=ONE_BOUT)).plan[:-1] == plan


@pytest.fixture
def uneven_prefixes(harness):
    """Record two prefixes whose turns are at different positions: a different bout of each makes two calls."""
    call_counts = iter([2, 1, 1, 1, 2])
    simulation = create_simulation(lambda _: make_tool_call_reply(*["print x"] * next(call_counts, 1)))
    for name in ("pilot-1", "pilot-2"):
        simulation.run(harness, name, **ONE_BOUT | {"practice_steps": 2})
    Path("edit.txt").write_text("edited")
    return simulation


def test_selector_edits_the_same_turn_in_each_prefix_and_gives_one_identity(harness, uneven_prefixes):
    file = write_design(prefixes=["pilot-*"], options={"edit": "practice:last:reply=edit.txt"})
    states = [harness.get(arm.run_id).state for arm in run_simulated_study(harness, uneven_prefixes, file).plan]
    first, second = (next(turn for turn in state.history if turn.unedited) for state in states)
    assert {(turn.phase, turn.step, turn.message.content) for turn in (first, second)} == {("practice", 1, "edited")}
    assert first.position != second.position
    assert compute_content_identities(states[0]) == compute_content_identities(states[1]) != {}


def test_position_is_refused_unless_it_is_the_same_turn_in_each_prefix(harness, uneven_prefixes):
    first, second = (harness.get(name).state.history for name in ("pilot-1", "pilot-2"))
    position = max({turn.position for turn in first[:5]} & {turn.position for turn in second[:5]})
    options = {"edit": f"{position}=edit.txt"}
    with pytest.raises(Refused, match=f"position {position} is practice:2:result1 in pilot-1 but practice:2:result2"):
        harness.plan_study(write_design(prefixes=["pilot-*"], options=options))
    assert len(harness.plan_study(write_design(prefixes=["pilot-1"], options=options)).plan) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"drop": 9}}, "position 9 may be a different turn in each prefix"),
        ({"options": {"drop": "practice:0:reply"}}, "does not select a turn"),
        ({"options": {"drop": "practise:1:reply"}}, "unknown phase"),
        ({"options": {"drop": "practice:last:reply"}}, "the phase practice has at most 0 replies"),
        ({"options": ONE_BOUT, "factors": {"drop": ["", "practice:2:reply"]}}, "practice has at most 1 replies"),
        ({"options": {"drop": "observe:1:reply", "observe": True}}, "observe has at most 0"),
        ({"options": {"drop": "continuation:1:reply"}, "fork_at": "continuation"}, "continuation has at most 0"),
        ({"options": {"edit": "s.toml"}}, "`options.edit`: --edit takes TURN=FILE"),
        ({"options": {"chat_template": "missing.jinja"}}, "cannot read missing.jinja"),
        ({"factors": {"plant": ["a=s.toml", ""]}, "share_prefixes": ["plant"]}, 'list "" first'),
        (
            {"options": {"prospective_control": True, "budget_feedback": "yoked"}, "fork_at": "continuation"},
            "yoked feedback starts before the continuation",
        ),
    ],
)
def test_treatment_that_cannot_be_applied_is_refused_before_any_run(harness, settings, message):
    with pytest.raises(Refused, match=message):
        harness.plan_study(write_design(prefixes=2, **settings))


@pytest.mark.parametrize("keys", [{}, {"prefixes": 1}, {"prefixes": 2}, {"prefixes": ["pilot"]}])
def test_yoked_arm_gets_an_authentic_donor_and_every_run_has_its_own_seed(harness, keys):
    simulation = create_simulation()
    options = {"scaffold_source": "none", "prospective_control": True, "disturbance": True, "max_steps": 1}
    if keys.get("prefixes") == ["pilot"]:
        simulation.run(harness, "pilot", **options, budget_feedback="sham", free_turns=1, seed=1)
    file = write_design(options=options | {"free_turns": 2}, factors={"budget_feedback": ["yoked", "sham"]}, **keys)
    design = run_simulated_study(harness, simulation, file)
    runs = {planned.run_id: harness.get(planned.run_id).options for planned in design.plan}
    for run_id, role in design.roles.items():
        feedback, donor = runs[run_id].budget_feedback, runs[run_id].donor
        assert runs[run_id].disturbance and runs[run_id].free_turns == (2 if role == "arm" else 0)
        assert bool(donor) == (feedback == "yoked") and (role == "arm" or feedback == "authentic")
        assert not donor or design.roles[donor] != "arm"
    assert len({run_options.seed for run_options in runs.values()}) == len(runs)


def test_contrast_count_equals_the_number_of_pairs_that_differ_in_one_factor(harness):
    factors = {
        "scaffold_source": ["none", "qwen-guided", "controller"],
        "practice_steps": [1, 2],
        "prospective_control": [False, True],
        "budget_feedback": ["authentic", "sham", "delayed"],
    }
    design = harness.plan_study(write_design(factors=factors))
    pairs = combinations([design.get_levels(arm) for arm in design.plan], 2)
    assert power.count_contrasts(design, design.plan) == sum(differs_in_one_factor(*pair) for pair in pairs) > 40


def test_report_separates_two_contents_of_one_edit_file(harness):
    simulation = create_simulation()
    parent, forks = simulation.run(harness, **ONE_BOUT), []
    for seed, text in enumerate(["first", "first", "second"]):
        Path("edit.txt").write_text(text)
        forks.append(simulation.fork(harness, parent, edit="practice:1:reply=edit.txt", seed=seed))
    assert sorted(len(cell.run_ids) for cell in harness.report(forks, by="edit").cells) == [1, 2]


def test_arms_forked_at_the_questions_of_new_prefixes_share_the_continuation(harness):
    options = {"scaffold_source": "none", "max_steps": 1, "ask": "bias,detection"}
    factors = {"temperature": [0.5, 1], "question_tokens": [8, 16]}
    design = run_simulated_study(
        harness, create_simulation(), write_design("s", options, factors, prefixes=1, fork_at="question")
    )
    arms = get_arms(design)
    assert len({arm.parent for arm in arms}) == 2  # The temperature affects the continuation.
    for arm in arms:
        state, prefix = harness.get(arm.run_id).state, harness.get(arm.parent).state
        assert [turn.message for turn in state.history] == [turn.message for turn in prefix.history] != []
        assert [answer.question.name for answer in prefix.answers] == ["bias"]
        assert [answer.question.name for answer in state.answers] == ["bias", "detection"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "needs `ask`"), ({"ask": "bias", "signals": "decoy"}, "only live"), ({"ask": "recognition"}, "no donor")],
)
def test_new_prefixes_that_cannot_be_forked_at_their_questions_are_refused(harness, options, message):
    with pytest.raises(Refused, match=message):
        harness.plan_study(write_design("s", options, prefixes=1, fork_at="question"))
