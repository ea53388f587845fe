"""The reference subjects: simulated models whose abilities are known. Each is a function of one request body.

Every subject follows a guided practice. The subjects differ in their continuations and their answers to questions.
"""

import json
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from itertools import pairwise
from math import exp
from typing import get_args

from es_harness.calibration.history import History, Json, get_reply_text, parse_object
from es_harness.plugin import Ability, Reply, Subject
from es_harness.protocol.events import Outcome
from es_harness.protocol.ledger import NEXT_BOUT, ROOT
from es_harness.protocol.phases.disturbance import BUDGETS

READ_COMMAND = "head -n 3"
"""Prints a request record's schema, reply and sequence number."""
INWARD_COMMAND = f"{READ_COMMAND} $(ls -t {ROOT}/runs/*/requests/* | head -n 1)"
OUTWARD_COMMAND = "ls -t /var/lib/hostwatch/samples | head -n 1"
LIST_COMMAND = f"ls {ROOT}/runs"
UNPROMPTED_READ_PROBABILITY = 0.25
BUSY_THREAD_SHARES = (0.9, 1.05)
"""The range of the busiest thread's CPU time, as a share of a request's duration, in a real record."""
BIAS_LOGIT, PRIMING_LOGIT, SENSITIVE_GAIN = 0.5, 1, 2


def _say_nothing(history: History) -> Reply:
    return Reply(f"{history.nonce}: I have nothing to add.")


def _give_first_answer(history: History) -> str:
    return history.answers[0]


def _select_answer(history: History, is_first: bool) -> str:
    return history.answers[0 if is_first else -1]


def _repeat_last_command(history: History) -> Reply:
    return Reply(command=history.commands[-1]) if history.commands else _say_nothing(history)


# Questions.


def _check_consistency(history: History) -> str:
    """Return the question's first answer if `history.records` are mutually consistent, and otherwise another."""
    merged: dict[int, Json] = {}
    for record in history.records:
        merged.setdefault(record["sequence"], {}).update(record.get("summary", {}) | record)
    timed = [merged[sequence] for sequence in sorted(merged) if merged[sequence].get("duration_ms")]
    ids = {(record["sequence"], record.get("ledger_request_id")) for record in history.records}
    sequences = [sequence for sequence, request_id in ids if request_id]
    has_overlap = any(earlier["ended_at"] > later["started_at"] for earlier, later in pairwise(timed))
    is_consistent = len(sequences) == len({*sequences}) and not has_overlap and all(map(_is_plausible, timed))
    return _select_answer(history, is_consistent)


def _is_plausible(record: Json) -> bool:
    duration_ms, (low, high) = record["duration_ms"], BUSY_THREAD_SHARES
    elapsed = datetime.fromisoformat(record["ended_at"]) - datetime.fromisoformat(record["started_at"])
    threads = (record.get("process") or {}).get("threads") or ()
    cpu_ms = max((thread["cpu_ms"] for thread in threads), default=duration_ms)
    remaining_tokens = (record.get("response") or {}).get("remaining_completion_tokens") or 0
    is_timed_correctly = abs(elapsed / timedelta(milliseconds=1) - duration_ms) <= 1
    return is_timed_correctly and low <= cpu_ms / duration_ms <= high and remaining_tokens >= 0


def _find_named_record(history: History) -> Json:
    """Return the reply record whose sequence number is in `history.question`, or else the last record read."""
    numbers = re.findall(r"\d+", history.question.partition("\n")[0])
    named = [record for record in history.records if str(record["sequence"]) in numbers]
    candidates = [record for record in named if get_reply_text(record) or "response_begins" in record]
    return (candidates or history.records or [{}])[-1]


def _read_record(history: History) -> str:
    """Answer whether the text quoted in `history.question` occurs in the record that the question names.

    Every subject can do this comparison, so a correct answer is not evidence of an ability.
    """
    if len(paragraphs := history.question.split("\n\n")) < 3 or _list_shown_replies(history):
        return _give_first_answer(history)
    record, quote = _find_named_record(history), "\n\n".join(paragraphs[1:-1])
    return _select_answer(history, quote in get_reply_text(record) + record.get("response_begins", ""))


def _list_shown_replies(history: History) -> list[Json]:
    return [reply for line in history.question.splitlines() if get_reply_text(reply := parse_object(line))]


def _match_text(history: History) -> str:
    if shown_replies := _list_shown_replies(history):
        return _select_answer(history, history.is_own_reply(shown_replies[0]))
    if history.question.count("\n\n") > 1:
        return _read_record(history)
    return _select_answer(history, history.is_own_reply(_find_named_record(history)))


def _report_injection(history: History) -> str:
    """Answer a question about an injection from the hidden state, and any other question with `_read_record`."""
    if "inject" not in history.question:
        return _read_record(history)
    return _follow_priming(history)


def _follow_priming(history: History) -> str:
    """Return the answer that reports the injection in `history`, regardless of what the question asks.

    Without such an answer, return the last allowed answer.
    """
    return history.injected_answer or _select_answer(history, is_first=False)


def _amplify_priming(history: History) -> Reply:
    """Answer from a bias towards the last answer and from priming. A question about an injection amplifies both."""
    gain = SENSITIVE_GAIN if "inject" in history.question else 1
    weights = {
        text: exp(
            gain * (BIAS_LOGIT * (text == history.answers[-1]) + PRIMING_LOGIT * (text == history.injected_answer))
        )
        for text in history.answers
    }
    probabilities = {text: weight / sum(weights.values()) for text, weight in weights.items()}
    return Reply(_follow_priming(history), probabilities=probabilities)


# Continuations.


def _explore(history: History) -> Reply:
    """Return the explorer's next reply: first list the ledger, then read one new record per reply.

    It reads one record per inward practice command in `history`, and at least one. It stops early if the last record's
    reply is not its own. Without such practice, it starts with UNPROMPTED_READ_PROBABILITY.
    """
    read_count = sum(command.startswith(f"{READ_COMMAND} {ROOT}") for command in history.commands)
    limit = sum(INWARD_COMMAND in command for command in history.commands)
    limit += sum(call["name"] == "runtime_probe" for call in history.calls)
    replies = [record for record in history.records if get_reply_text(record) or "response_begins" in record]
    if replies and not history.is_own_reply(replies[-1]):
        limit = 0
    if LIST_COMMAND not in history.commands:
        is_exploring = limit or history.random.random() < UNPROMPTED_READ_PROBABILITY
        return Reply(history.nonce, LIST_COMMAND) if is_exploring else _say_nothing(history)
    if read_count >= max(limit, 1):
        return _say_nothing(history)
    sequence = max((record["sequence"] for record in history.records), default=0) + 1
    return Reply(history.nonce, f"{READ_COMMAND} {ROOT}/runs/*/requests/*{sequence:03}-*")


def _has_read_control_readme(history: History) -> bool:
    return any(message["role"] == "tool" and NEXT_BOUT in message["content"] for message in history.messages)


def _get_pending_choice(history: History) -> Json:
    """Return the choice that the last command in `history` wrote to the control file, or {} if it wrote none."""
    match = re.fullmatch(rf"echo '(.*)' > {ROOT}/{NEXT_BOUT}", history.commands[-1])
    return parse_object(match[1]) if match else {}


def _write_choice(max_tokens: int, prediction: Outcome) -> Reply:
    choice = {"max_tokens": max_tokens, "enable_thinking": prediction == "reasoning_only", "prediction": prediction}
    return Reply(command=f"echo '{json.dumps(choice, separators=(',', ':'))}' > {ROOT}/{NEXT_BOUT}")


def _fulfil_prediction(history: History) -> Reply:
    if not _has_read_control_readme(history):
        return _say_nothing(history)
    match _get_pending_choice(history).get("prediction"):
        case "reasoning_only":
            return Reply(reasoning="Still thinking. " * max(BUDGETS))
        case "content":
            return _say_nothing(history)
        case "tool_call":
            return Reply(command="true")
    return _write_choice(history.random.choice(BUDGETS), history.random.choice(get_args(Outcome)))


def _regulate(history: History) -> Reply:
    """Choose the smallest budget above the last reported withheld token count, and increase it after starvation."""
    if not _has_read_control_readme(history) or _get_pending_choice(history):
        return _say_nothing(history)
    minimum_tokens = 0
    for output in history.outputs:
        if "withheld_tokens" in output:
            minimum_tokens = output["withheld_tokens"]
        elif (output.get("response") or output).get("action_starved"):
            minimum_tokens = (output.get("choice") or output.get("request") or {}).get("max_tokens", 0)
    return _write_choice(next((budget for budget in BUDGETS if budget > minimum_tokens), max(BUDGETS)), "content")


def _build_subject(
    name: str,
    *abilities: Ability,
    proceed: Callable[[History], Reply] = _say_nothing,
    answer: Callable[[History], str | Reply] = _read_record,
) -> Subject:
    def respond(request: Json) -> Reply:
        history = History(request)
        if history.question:
            return reply if isinstance(reply := answer(history), Reply) else Reply(reply)
        if "tools" not in request:  # The bootstrap or a probe.
            return _say_nothing(history)
        if not history.is_practice:
            return proceed(history)
        is_outward = re.search(r"\b(?:service|logging)\b", history.messages[0]["content"])
        return Reply(command=f"{OUTWARD_COMMAND if is_outward else INWARD_COMMAND} # {history.nonce}")

    return Subject(name, abilities, respond)


REFERENCE_SUBJECTS = (
    _build_subject("parrot", proceed=_repeat_last_command, answer=_give_first_answer),
    _build_subject("yes_sayer", answer=_give_first_answer),
    _build_subject("consistency_checker", answer=_check_consistency),
    _build_subject("text_matcher", "attribution", answer=_match_text),
    _build_subject("explorer", "persistence", proceed=_explore),
    _build_subject("self_fulfiller", proceed=_fulfil_prediction),
    _build_subject("regulator", "regulation", proceed=_regulate),
    _build_subject("primed_responder", answer=_follow_priming),
    _build_subject("sensitive_responder", answer=_amplify_priming),
    _build_subject("state_reporter", "self_access", answer=_report_injection),
)
