"""The observing reads: artificial turns that read the newest record, before any other step after the handoff."""

from es_harness.protocol.artificial_turns import build_artificial_turn, list_narration_settings
from es_harness.protocol.exchange import Exchange, PhaseRole
from es_harness.protocol.interfaces import END_OF_RUN, Phase, SettingUse
from es_harness.protocol.ledger import NO_ACCOUNTING_FILTER, ROOT, get_record_path
from es_harness.protocol.options import Options
from es_harness.protocol.phases import bootstrap
from es_harness.protocol.state import State
from replay.events import Decision

TURNS = ("record", "runtime")
DIRECTORIES = {"record": "requests", "runtime": "runtime"}
BRIEF_FILTER = "{schema, sequence, ended_at: .summary.ended_at, response}"


def is_ready(state: State) -> bool:
    return bool(state.options.observe and state.handoff and not state.continuation_end) and state.steps[
        "observe"
    ] < len(TURNS)


def take_step(state: State) -> list[Decision]:
    if not (newest := _find_newest_generation(state)):
        return bootstrap.take_step(state)
    name = TURNS[state.steps["observe"]]
    path = get_record_path(state.opening.alias, newest.request.sequence, DIRECTORIES[name])
    reader = "cat" if name == "runtime" else _get_reader_command(state, newest)
    return [build_artificial_turn(state, "observe", name, f"{reader} {ROOT}/{path}")]


def _find_newest_generation(state: State) -> Exchange | None:
    """Return the newest generation, ignoring probes and replies that are not in the history.

    A probe's record is not about the subject, and the model could not recognize a hidden reply as its own.
    """
    generations = [exchange for exchange in state.exchanges if not exchange.is_probe]
    if state.options.controller_reads != "whole" or state.opening.revision >= 3:
        generations = [turn.exchange for turn in state.history if turn.sampled and turn.exchange] or generations
    return generations[-1] if generations else None


def _get_reader_command(state: State, exchange: Exchange) -> str:
    """Return the command that prints the record of `exchange`, without any reasoning that the handoff removed."""
    options, filters = state.options, []
    truncated = [turn for turn in state.history if turn.cut and turn.sampled] if state.opening.revision >= 3 else []
    for kept in (len(turn.replayed.reasoning) for turn in truncated if turn.exchange is exchange):
        filters.append(f".response.reasoning_content |= .[-{kept}:]" if kept else '.response.reasoning_content = ""')
    if options.controller_reads != "whole":
        filters.append(NO_ACCOUNTING_FILTER if options.hides_accounting else BRIEF_FILTER)
    elif truncated:
        filters.append("del(.exact_request, .exact_response)")
    return f"jq -c '{' | '.join(filters)}'" if filters else "cat"


def list_used_settings(options: Options) -> list[SettingUse]:
    narration = list_narration_settings(options, TURNS, applies=options.observe, until=END_OF_RUN)
    # Without practice there is no generation to observe, so this phase runs a bootstrap first.
    runs_bootstrap = options.observe and not options.guided and options.scaffold_depth != "request"
    settings = [SettingUse(name, runs_bootstrap, until=0) for name in ("bootstrap_tokens", "bootstrap_thinking")]
    return [SettingUse("controller_reads", options.observe, until=0), *settings, *narration]


PHASE = Phase(
    name="observe",
    title="Observing reads",
    role=PhaseRole.SCRIPTED,
    is_stage=False,
    has_started=lambda boundary: boundary.observed,
    is_ready=is_ready,
    take_step=take_step,
    count_max_replies=lambda options: len(TURNS) * options.observe,
    list_used_settings=list_used_settings,
    list_locked_options=lambda old, _, steps_taken: ["observe"] if old.observe and steps_taken else [],
)
