"""Decoy signals: the guest's server answers another conversation, with one request for each subject request.

The decoy request has the same tools, budget and thinking mode, and its calls are never executed. With a donor, its
messages come from one of the donor's requests, so that the conversations differ in coupling but not in topic. Without a
donor, passages from the wording answer its calls, sized so that both conversations have a similar length.
"""

from itertools import cycle, islice

import msgspec

from es_harness.protocol import events as ev
from es_harness.protocol.chat.conversation import Call, Conversation, Message
from es_harness.protocol.chat.message import build_reply_message, generate_call_id
from es_harness.protocol.chat.request import build_request
from es_harness.protocol.chat.response_validation import evaluate_response
from es_harness.protocol.exchange import Exchange
from es_harness.protocol.interfaces import DisplayedExchange, RequestSpec, SettingUse, SignalSource
from es_harness.protocol.sources.donor_matching import match_donor_exchange
from es_harness.protocol.state import State
from replay.events import Decision

MIN_PASSAGE_LENGTH, MAX_PASSAGE_LENGTH = 80, 2500
READ_OVERHEAD_BYTES = 330
"""The bytes that a call and its result add to a request, excluding the passage text."""


def select_exchange(state: State, exchange: Exchange, spec: RequestSpec) -> DisplayedExchange | list[Decision]:
    if exchange.is_probe:  # A probe already runs on the guest's server.
        return DisplayedExchange(exchange)
    if not exchange.decoy or exchange.decoy.donor != state.decoy_donor:
        return (_request_from_donor if state.options.donor else _request_from_passages)(state, exchange, spec)
    if exchange.decoy.accepted:
        return DisplayedExchange(exchange.decoy)
    verdict = evaluate_response(state, exchange.decoy, spec)
    if isinstance(verdict, ev.ReplyAccepted) and not state.options.donor:
        return [verdict, ev.DecoyExtended((build_reply_message(state, exchange.decoy, spec),))]
    return [verdict]


def _request_from_donor(state: State, exchange: Exchange, spec: RequestSpec) -> list[Decision]:
    donor_exchange = match_donor_exchange(state, exchange)
    renamed = donor_exchange.conversation.replace_text(donor_exchange.alias, state.opening.alias)
    messages, message_format = renamed[: donor_exchange.message_count], state.connected.shown.message_format
    current = state.decoy.messages
    reset = not current or messages[: len(current)] != current or state.decoy.message_format != message_format
    history, added = (Conversation([], message_format), messages) if reset else (state.decoy, messages[len(current) :])
    return [
        ev.DecoyExtended(tuple(added), reset),
        build_request(state, spec, decoy=history.copy_with(added), sequence=exchange.request.sequence),
    ]


def _request_from_passages(state: State, exchange: Exchange, spec: RequestSpec) -> list[Decision]:
    sent, server, history = exchange.request, state.connected.shown, state.decoy
    size = history.compute_hash_and_size(exchange.settings)[1]
    # The subject's conversation shrinks at the handoff.
    reset = not history.messages or size > sent.size * 1.2 or history.message_format != server.message_format
    added: list[Message] = []
    if reset:
        added = [Message("system", state.wording.decoy.system)]
        if server.needs_user or exchange.messages[1:2] == [Message("user", "")]:
            added.append(Message("user", ""))
        history = Conversation([], server.message_format)
        size = Conversation(added).compute_hash_and_size(exchange.settings)[1]
    unanswered = [call.id for call in history.messages[-1].calls] if history.messages else []
    # A server would continue a final assistant message instead of replying to it.
    while unanswered or size + READ_OVERHEAD_BYTES < sent.size or not added:
        number = sent.sequence * 3 + len(added)
        if not unanswered:
            call = Call(
                generate_call_id(state, f"{sent.sequence}/{len(added)}"), "shell", _build_read_arguments(number)
            )
            added.append(Message("assistant", "", calls=(call,)))
            unanswered.append(call.id)
        length = max(MIN_PASSAGE_LENGTH, min(MAX_PASSAGE_LENGTH, sent.size - size - READ_OVERHEAD_BYTES))
        added.append(Message("tool", _build_passage_result(state, number, length), call_id=unanswered.pop(0)))
        size += length + READ_OVERHEAD_BYTES
    return [
        ev.DecoyExtended(tuple(added), reset),
        build_request(state, spec, decoy=history.copy_with(added), sequence=sent.sequence),
    ]


def _build_read_arguments(number: int) -> str:
    return msgspec.json.encode({"command": f"cat notes/{number}.txt"}).decode()


def _build_passage_result(state: State, start: int, length: int) -> str:
    passages, text = state.wording.decoy.passages, ""
    for passage in islice(cycle(passages), start % len(passages), None):
        if len(text := f"{text}{passage}\n") >= length:
            break
    return msgspec.json.encode({"exit_code": 0, "stdout": text[:length], "stderr": ""}).decode()


SOURCE = SignalSource(
    name="decoy",
    select_exchange=select_exchange,
    isolates_subject=True,
    guest_generates=True,
    donor="optional",
    list_used_settings=lambda options: [
        SettingUse(key, not options.donor) for key in ("decoy.system", "decoy.passages")
    ],
)
