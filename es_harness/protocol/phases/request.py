"""The request layer: artificial turns that read the bootstrap's record."""

from es_harness.protocol.artificial_turns import build_artificial_turn, list_narration_settings
from es_harness.protocol.exchange import PhaseRole
from es_harness.protocol.interfaces import Phase, SettingUse
from es_harness.protocol.ledger import (
    BUDGET_VIEW,
    CONTINUITY,
    NO_ACCOUNTING_FILTER,
    README,
    ROOT,
    SUMMARIES,
    get_record_path,
)
from es_harness.protocol.options import Options
from es_harness.protocol.phases import control, feedback
from es_harness.protocol.state import State
from replay.events import Decision

TURNS = ("ledger", "summary", "exchange", "continuity", "budget")
README_SETTINGS = ("control.readme", "control.fixed_thinking", "control_example", "disturbance", "choose_thinking")
EXCHANGE_FILTER = "{response, request: (.summary.request | {max_completion_tokens, enable_thinking, system_prompt})}"
SUMMARY_FILTER = "del(.response, .started_at, .duration_ms)"
ACCOUNTING_FILTER = "{finish_reason, usage, component_tokens, remaining_completion_tokens, action_starved}"
MINIMAL_BUDGET_FILTER = "del(.schema, .response.usage, .response.component_tokens)"


def get_turn_names(options: Options) -> tuple[str, ...]:
    if options.scaffold_depth != "request":
        return ()
    if options.controller_reads == "minimal":
        return ("budget", "readme")
    return (*TURNS, "readme") if options.prospective_control else TURNS


def take_step(state: State) -> list[Decision]:
    bootstrap, controlled = state.bootstrap, state.options.prospective_control
    assert bootstrap and bootstrap.exchange
    if controlled and BUDGET_VIEW not in state.written_files:
        return control.create_files(state) + feedback.write_budget_view(state, bootstrap.exchange)
    name = get_turn_names(state.options)[state.steps["request"]]
    path = f"{ROOT}/{get_record_path(state.opening.alias, bootstrap.exchange.request.sequence)}"
    commands = {
        "ledger": f"find {ROOT} -maxdepth 2 -type f | sort",
        "summary": f"tail -n 1 {ROOT}/{SUMMARIES}",
        "exchange": f"jq '{EXCHANGE_FILTER}' {path}" if controlled else f"cat {path}",
        "continuity": f"cat {ROOT}/{CONTINUITY}",
        "budget": f"cat {ROOT}/{BUDGET_VIEW}" if controlled else f"jq '.summary.response | {ACCOUNTING_FILTER}' {path}",
        "readme": f"cat {ROOT}/{README}",
    }
    if state.options.hides_accounting:
        commands["summary"] += f" | jq -c '{SUMMARY_FILTER}'"
        commands["exchange"] = f"jq '{NO_ACCOUNTING_FILTER}' {path}"
    if state.options.controller_reads == "minimal":
        commands["budget"] = f"jq -c '{MINIMAL_BUDGET_FILTER}' {ROOT}/{BUDGET_VIEW}"
    return [build_artificial_turn(state, "request", name, commands[name])]


def list_used_settings(options: Options) -> list[SettingUse]:
    names = get_turn_names(options)
    narrated = "continuity" in names and options.scaffold_style != "silent"
    return [
        SettingUse("ownership_anchor", narrated, until=TURNS.index("continuity")),
        SettingUse("controller_reads", options.prospective_control, until=TURNS.index("summary")),
        *(SettingUse(name, options.prospective_control, until=0) for name in README_SETTINGS),
        SettingUse("control.disturbance", options.disturbance, until=0),
        *list_narration_settings(options, names, applies=bool(names)),
    ]


def list_locked_options(old: Options, new: Options, steps_taken: int) -> list[str]:
    """Return the options that cannot change from `old` to `new`. At `steps_taken` 0, no budget file exists yet."""
    is_same_view = {old.budget_feedback, new.budget_feedback} in ({"authentic", "delayed"}, {"sham", "sham-all"})
    locked = [*([] if is_same_view else ["budget_feedback"]), *(["donor"] if new.needs_donor else [])]
    if get_turn_names(old) != get_turn_names(new):
        locked.append("controller_reads")
    if not new.choose_thinking:  # The README states the fixed mode.
        locked.append("thinking")
    return locked if steps_taken else []


PHASE = Phase(
    name="request",
    title="Request layer",
    role=PhaseRole.SCRIPTED,
    is_ready=lambda state: state.steps["request"] < len(get_turn_names(state.options)),
    take_step=take_step,
    count_max_replies=lambda options: len(get_turn_names(options)),
    list_used_settings=list_used_settings,
    list_locked_options=list_locked_options,
)
