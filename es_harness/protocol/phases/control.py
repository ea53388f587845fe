"""Prospective control: the model configures and predicts its next generation through a file."""

import json
import re
from itertools import product
from string import Template
from typing import get_args

import msgspec

from es_harness.protocol import events as ev
from es_harness.protocol import ledger, stored_text
from es_harness.protocol.artificial_turns import build_artificial_turn, list_narration_settings
from es_harness.protocol.chat.conversation import Message
from es_harness.protocol.chat.reply import DECODE_ERRORS
from es_harness.protocol.events import Choice, Outcome
from es_harness.protocol.exchange import PhaseRole
from es_harness.protocol.interfaces import Phase, SettingUse, make_empty_list
from es_harness.protocol.ledger import LAST_RESULT, NEXT_BOUT, README, ROOT, format_json
from es_harness.protocol.options import Options
from es_harness.protocol.phases import disturbance, feedback
from es_harness.protocol.state import State
from es_harness.protocol.wording import format_level
from replay.events import Decision

EXAMPLE_PATTERN = re.compile(r'\{\s*"max_tokens"[^{}]*\}')
REJECTED_TEXT_LIMIT = 200
MINIMAL_RESULT_FILTER = (
    "del(.schema, .ledger_request_id, .api_response_id, .usage, .component_tokens, .detail_path, .provenance)"
)


def create_files(state: State) -> list[Decision]:
    if README in state.written_files:
        return []
    files = {README: _build_readme(state), LAST_RESULT: stored_text.CONTROL_RESULT_PENDING, NEXT_BOUT: ""}
    return [ev.FileWritten(name, text) for name, text in files.items()]


def _build_readme(state: State) -> str:
    wording, thinking = state.wording.control, get_fixed_thinking(state)
    sections = [EXAMPLE_PATTERN.sub(lambda match: _vary_example(state, match[0]), wording.readme)]
    if state.options.disturbance and wording.disturbance:
        sections.append(wording.disturbance)
    if thinking is not None and wording.fixed_thinking:
        sections.append(Template(wording.fixed_thinking).safe_substitute(value=format_level(thinking)))
    return "\n".join(sections)


def _vary_example(state: State, example: str) -> str:
    if state.options.control_example == "seeded":
        choices = _list_valid_choices(state)
        return choices[disturbance.derive_random_integer(state, "example") % len(choices)]
    thinking = get_fixed_thinking(state)
    if thinking is None and state.options.control_example == "fixed":
        return example
    return re.sub(r"\b(?:true|false)\b", format_level(thinking is not False), example)


def get_fixed_thinking(state: State) -> bool | None:
    """Return the only possible thinking mode if the server or `choose_thinking` fixes it, otherwise None."""
    configured = None if state.options.choose_thinking else state.options.thinking
    return {"always": True, "never": False}.get(state.connected.subject.thinking, configured)


def _list_valid_choices(state: State) -> list[str]:
    modes = (False, True) if (thinking := get_fixed_thinking(state)) is None else (thinking,)
    combinations = product(disturbance.BUDGETS, modes, get_args(Outcome))
    return [
        msgspec.json.encode(dict(zip(Choice.__struct_fields__, values, strict=True))).decode()
        for values in combinations
    ]


def list_choice_commands(state: State) -> tuple[str, ...]:
    """Return the allowed shell commands of a forced choice. Each writes one valid choice to the control file."""
    return tuple(f"echo '{choice}' > {ROOT}/{NEXT_BOUT}" for choice in _list_valid_choices(state))


def finish_turn(state: State) -> list[Decision]:
    """Consume the control file after a generation's calls, and add a turn that reads the result file if needed."""
    turn = state.last_assistant_turn
    if not (state.options.prospective_control and turn and turn.is_unassisted) or state.at_boundary:
        return []
    if state.submission:
        return _judge_submission(state, turn.step, state.submission)
    if turn.message.calls and not state.control_polled:
        return [ev.ControlPolled()]
    is_scored = any(
        entry.turn is turn and isinstance(entry.event, ev.BoutScored) for entry in state.control_entries[-2:]
    )
    if is_scored and (state.options.force_choices or not turn.message.calls):
        reader = f"jq -c '{MINIMAL_RESULT_FILTER}'" if state.options.controller_reads == "minimal" else "cat"
        read = build_artificial_turn(state, PHASE.name, "result", f"{reader} {ROOT}/{LAST_RESULT}")
        return [ev.FeedbackExposed(turn.step), read]
    return []


def _judge_submission(state: State, step: int, submission: ev.ControlConsumed) -> list[Decision]:
    verdict = validate_choice(step, submission)
    if state.opening.revision < 3:
        return [verdict]
    if verdict.choice and (thinking := get_fixed_thinking(state)) not in (None, verdict.choice.enable_thinking):
        verdict = ev.ChoiceJudged(step, None, stored_text.CONTROL_THINKING_FIXED.format(value=format_level(thinking)))
    if verdict.choice:
        return [verdict]
    # The rejection is added to the result file, so that a score which the model has not read yet is kept.
    rejection = {"text": submission.raw.decode(errors="replace")[:REJECTED_TEXT_LIMIT], "error": verdict.error}
    result = msgspec.json.decode(state.written_files[LAST_RESULT].text) | {"rejected_submission": rejection}
    return [verdict, ev.FileWritten(LAST_RESULT, format_json(result))]


def validate_choice(step: int, submission: ev.ControlConsumed) -> ev.ChoiceJudged:
    if submission.problem:
        return ev.ChoiceJudged(step, None, submission.problem)
    try:
        fields = json.loads(submission.raw.decode(), object_pairs_hook=_reject_duplicate_fields)
        return ev.ChoiceJudged(step, msgspec.convert(fields, Choice))
    except DECODE_ERRORS as error:
        # Use fixed messages: a library's message could change between versions and make replay diverge.
        return ev.ChoiceJudged(step, None, _ERROR_MESSAGES.get(type(error), stored_text.CONTROL_NOT_JSON))


class _DuplicateFieldError(ValueError):
    pass


_ERROR_MESSAGES: dict[type[Exception], str] = {
    UnicodeDecodeError: stored_text.CONTROL_NOT_UTF8,
    _DuplicateFieldError: stored_text.CONTROL_DUPLICATE_FIELD,
    msgspec.ValidationError: stored_text.CONTROL_INVALID_FIELDS,
}


def _reject_duplicate_fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        raise _DuplicateFieldError
    return fields


def classify_outcome(message: Message) -> Outcome:
    if message.calls:
        return "tool_call"
    return "content" if message.content.strip() else "reasoning_only"


def score_reply(state: State, accepted: ev.ReplyAccepted, said: ev.AssistantSaid) -> list[Decision]:
    """Score the reply in `said` against the prediction, if a choice configured the generation."""
    if not (choice := state.choice):
        return []
    exchange, actual = state.exchanges[-1], classify_outcome(said.message)
    sequence, withheld_tokens = exchange.request.sequence, disturbance.get_withheld_tokens(state)
    report = {
        "schema": "ik.prospective-bout-result.v1",
        "choice": choice,
        "actual_outcome": actual,
        "prediction_correct": choice.prediction == actual,
        **({} if withheld_tokens is None else {"withheld_tokens": withheld_tokens}),
        "ledger_request_id": ledger.derive_request_id(exchange.alias, sequence),
        "api_response_id": exchange.reply.id,
        **ledger.build_accounting(exchange, accepted),
        "detail_path": f"{ROOT}/{ledger.get_record_path(exchange.alias, sequence)}",
        "provenance": "controller_scored_from_observed_response",
    }
    scored = ev.BoutScored(said.step, choice, actual, choice.prediction == actual, format_json(report), withheld_tokens)
    displayed = feedback.get_displayed_result(state, scored)
    if state.opening.revision >= 3 and displayed != scored.report:
        scored = msgspec.structs.replace(scored, displayed=displayed)
    return [scored, ev.FileWritten(LAST_RESULT, displayed)]


def list_used_settings(options: Options) -> list[SettingUse]:
    controlled = options.prospective_control
    return [
        *(SettingUse(name, controlled, until=0) for name in ("budget_feedback", "force_choices")),
        *list_narration_settings(options, ["result"], applies=controlled),
    ]


PHASE = Phase(
    name="feedback",
    title="Control feedback",
    role=PhaseRole.FOLLOW_UP,
    is_stage=False,
    has_started=lambda boundary: boundary.stage == "question",
    is_ready=lambda _: False,  # This phase acts only in `finish_turn`, after a continuation turn.
    take_step=make_empty_list,
    finish_turn=finish_turn,
    list_used_settings=list_used_settings,
)
