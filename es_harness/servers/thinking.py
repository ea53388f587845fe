"""Find the request fields that switch a model's thinking and set its effort, and verify that they have an effect."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from es_harness.protocol.chat.reply import Reply
from es_harness.protocol.chat.request import merge_fields
from es_harness.protocol.events import ServerInfo
from es_harness.servers import template_checks
from es_harness.servers.negotiation import MINIMAL_TRIAL, OPTIONAL_FIELDS, apply_changes, is_accepted
from es_harness.servers.trials import TrialSender, get_reply
from replay.errors import Refused

Fields = dict[str, Any]

SWITCHES: tuple[tuple[Fields, Fields], ...] = (
    ({"chat_template_kwargs": {"enable_thinking": True}}, {"chat_template_kwargs": {"enable_thinking": False}}),
    ({"reasoning_effort": "medium"}, {"reasoning_effort": "none"}),  # OpenAI, Gemini, Groq
    ({"reasoning": {"enabled": True}}, {"reasoning": {"enabled": False}}),  # OpenRouter, Together
    ({"thinking": {"type": "enabled"}}, {"thinking": {"type": "disabled"}}),  # DeepSeek, Z.AI
    ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"thinking": {"type": "disabled"}}),  # Anthropic
    ({"reasoning_effort": "high"}, {"reasoning_effort": "none"}),  # Mistral
    ({"chat_template_kwargs": {"thinking": True}}, {"chat_template_kwargs": {"thinking": False}}),
)
"""The known pairs of fields that turn thinking on and off."""
MAX_MARKUP_TOKENS = 16


def has_reasoning(reply: Reply) -> bool:
    """Return whether the model reasoned in `reply`.

    The evidence is reasoning text, a reported reasoning token count, or a completion token count that exceeds the size
    of the visible output in bytes by more than `MAX_MARKUP_TOKENS`.
    """
    visible_bytes = len(reply.content.encode()) + sum(len(call.function.text) for call in reply.calls)
    surplus_tokens = (reply.get_token_count("completion_tokens") or 0) - visible_bytes
    return bool(reply.reasoning.strip() or reply.hidden_reasoning_tokens or surplus_tokens > MAX_MARKUP_TOKENS)


def prefetch_first_switch(sender: TrialSender, server: ServerInfo) -> None:
    """Send the first trials of `detect_switch` together with that of `identify_server`, to save one round trip.

    Their responses go unused if `identify_server` changes the request format of `server`.
    """
    sender.prefetch_responses(partial(_request_reply, sender, server, fields) for fields in ({}, *SWITCHES[0]))


def _request_reply(sender: TrialSender, server: ServerInfo, fields: Fields) -> Reply | None:
    variant = apply_changes(server, {"thinking_off": fields})
    return get_reply(sender.send(variant, MINIMAL_TRIAL, OPTIONAL_FIELDS))


def detect_switch(sender: TrialSender, server: ServerInfo) -> ServerInfo:
    """Return `server` with the first of `SWITCHES` that changes whether its replies have reasoning."""
    request_reply = partial(_request_reply, sender, server)

    def is_thinking(fields: Fields) -> bool | None:
        return has_reasoning(reply) if (reply := request_reply(fields)) else None

    thinks_by_default = bool(is_thinking({}))
    changes: Fields = {"thinking": "always" if thinks_by_default else "never", "thinking_on": {}}
    sender.prefetch_responses(partial(request_reply, fields) for fields in SWITCHES[0])
    for index, (on, off) in enumerate(SWITCHES):
        if index == 1:
            sender.prefetch_responses(partial(request_reply, pair[thinks_by_default]) for pair in SWITCHES[1:])
        if is_thinking(off if thinks_by_default else on) is (not thinks_by_default):
            # The default mode needs no field, so a server may reject that mode's fields.
            changes = {
                "thinking": "switch",
                "thinking_on": on if is_thinking(on) else {},
                "thinking_off": off if is_thinking(off) is False else {},
            }
            break
    if changes["thinking"] != "never" and (reply := request_reply(changes["thinking_on"])):
        changes["hides_reasoning"] = not reply.reasoning.strip()
        if reply.choices[0].message.reasoning and not reply.choices[0].message.reasoning_content:
            changes["reasoning_keys"] = ("reasoning",)
    return apply_changes(server, changes)


def detect_unprompted_thinking(sender: TrialSender, server: ServerInfo) -> ServerInfo:
    """Return `server`, with `thinking` set to "always" if a trial reply contains reasoning.

    The trial is sent only if the chat template has no thinking switch but renders earlier reasoning.
    """
    if server.thinking != "never" or server.drops_reasoning not in ("never", "without_user"):
        return server
    reply = get_reply(sender.send(server, MINIMAL_TRIAL._replace(max_tokens=16)))
    return replace(server, thinking="always") if reply and has_reasoning(reply) else server


def apply_effort(sender: TrialSender, server: ServerInfo, effort: str) -> ServerInfo:
    """Return `server` with `effort` in the fields that enable thinking. Raise `Refused` if no field has an effect."""
    thinking_on = server.effective_conventions.thinking_on

    def list_variants(level: str) -> list[ServerInfo]:
        fields = (
            {"chat_template_kwargs": {"reasoning_effort": level}}
            if server.renders
            else {"reasoning": {"effort": level}},
            {"reasoning_effort": level},
        )
        # The field that the switch already uses is tried first.
        ordered = fields if fields[0].keys() & thinking_on.keys() else fields[::-1]
        return [apply_changes(server, {"thinking_on": merge_fields(thinking_on, item)}) for item in ordered]

    trial = MINIMAL_TRIAL._replace(thinking=True)
    # A server reads a field if another level changes its prompt, or if it rejects an invalid level.
    other_level = "invalid" if not server.renders else "high" if effort == "low" else "low"
    for variant, control in zip(list_variants(effort), list_variants(other_level), strict=True):
        if server.renders:
            prompt, other_prompt = (
                template_checks.render_trial(sender.client, item, trial) for item in (variant, control)
            )
            has_effect = bool(prompt) and prompt != other_prompt
        else:
            reply = get_reply(sender.send(variant, trial, OPTIONAL_FIELDS))
            has_effect = bool(reply and has_reasoning(reply)) and not is_accepted(sender, control, trial)
        if has_effect and server.thinking != "never":
            return variant
    raise Refused(
        f"--reasoning-effort {effort} has no verifiable effect on {server.name}:"
        " omit it, or send the server's own field with --extra-body"
    )
