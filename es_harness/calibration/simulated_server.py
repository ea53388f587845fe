"""A model server backed by a simulated subject, and a pool that pairs such a server with a real sandbox."""

import json
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from math import log
from random import Random
from typing import Any, Self

import msgspec

from es_harness.guest.usage import ProcessUsage, ThreadUsage, UsageSample
from es_harness.plugin import Reply, Subject
from es_harness.protocol import events as ev
from es_harness.protocol.chat import reply as chat
from es_harness.protocol.chat.request import SAMPLERS
from es_harness.protocol.exchange import Exchange
from es_harness.protocol.options import Options
from es_harness.protocol.registry import Registry
from es_harness.runtime.interfaces import Injector, ModelServer, ServerLease
from es_harness.runtime.server_pool import Host, ServerPool
from es_harness.servers import generation
from es_harness.servers.client import RawResponse

CHARACTERS_PER_TOKEN = 4
CALL_MARKUP_TOKENS = 12
"""The number of tokens for the tags and the tool name that a model generates around a call's arguments."""
DURATIONS_MS = range(1, 7)
"""The simulated generation durations. They are short because a run waits for them in real time."""
SERVER_PID = 2
DEFAULT_REASONING = "Let me consider what the last result shows, and what to do next."
CONVENTIONS = ev.Conventions(
    thinking_on={"enable_thinking": True},
    thinking_off={"enable_thinking": False},
    sampler_keys={name: name for name in SAMPLERS},
)


@dataclass
class SimulatedServer(ModelServer):
    """Passes each request body to `subject`, and enforces the request's schema, thinking mode and token budget."""

    subject: Subject
    model: str
    cpu_ms: int = 0
    primed_vector: ev.ControlVector | None = None
    """The control vector to inject into the next request, or None for no injection."""

    @property
    def info(self) -> ev.ServerInfo:
        return ev.ServerInfo(
            self.model, thinking="switch", drops_reasoning="never", forcing="schema", conventions=CONVENTIONS
        )

    def validate(
        self, options: Options, registry: Registry, inapplicable: set[str], *, probes_only: bool = False
    ) -> Self:
        return self

    def generate(self, exchange: Exchange, body: bytes, get_time: Callable[[], int]) -> ev.ModelReplied:
        started_at, request = get_time(), msgspec.json.decode(body)
        random = Random(f"{request.get('seed')} {len(request['messages'])}")
        duration_ms = random.choice(DURATIONS_MS)
        vector, self.primed_vector = self.primed_vector, None
        hidden_state = {"injection": {"concept": vector.concept}} if vector and vector.scale else {}
        response = build_response(request, self.subject.respond(request | hidden_state), _count_tokens(body))
        response |= {"id": f"chatcmpl-{random.getrandbits(64):016x}", "model": self.model}
        ended_at = started_at + duration_ms * 10**6
        time.sleep(max(0, ended_at - get_time()) / 10**9)
        self.cpu_ms += duration_ms
        raw_response = RawResponse(started_at, ended_at, 200, msgspec.json.encode(response), 0)
        return generation.parse_chat_response(raw_response, self.info, exchange)

    def sample_usage(self) -> UsageSample:
        """Return CPU counters with the main thread busy for the entire request, as in llama-server."""
        threads = (ThreadUsage(SERVER_PID, self.cpu_ms), ThreadUsage(SERVER_PID + 1, self.cpu_ms // 2))
        return UsageSample((ProcessUsage(SERVER_PID, 1 << 20, threads),), ())

    def count_tokens(self, reply: chat.Reply) -> ev.Tokens:
        calls = "".join(call.function.text for call in reply.calls)
        return ev.Tokens(*map(_count_tokens, (reply.reasoning, reply.content, calls)))

    def prime_cache(self, body: bytes, *, skip_save: bool = False) -> None:
        self.primed_vector = None

    def render_prompt(self, exchange: Exchange, body: bytes) -> None:
        return None


@dataclass
class SimulatedInjector(Injector):
    server: SimulatedServer
    vector: ev.ControlVector

    def prime_cache(self, body: bytes, message_indices: Sequence[int], *, skip_save: bool = False) -> None:
        self.server.primed_vector = self.vector

    def confirm_injection(self, response: ev.ModelReplied) -> bool:
        return True


class SimulatedPool(ServerPool):
    """Leases a real sandbox and simulated servers, ignoring the guest, server and model options."""

    subject: Subject

    @contextmanager
    def lease_servers(
        self, options: Options, *, isolate_subject: bool, given: Collection[str]
    ) -> Iterator[ServerLease]:
        # With a `base_url`, the pool starts no server, and each concurrent run gets its own sandbox.
        options = Options(model=options.model, base_url="simulated")
        with super().lease_servers(options, isolate_subject=isolate_subject, given=given) as lease:
            yield lease

    def _create_lease(self, host: Host, options: Options, isolate_subject: bool, given: Collection[str]) -> ServerLease:
        server = SimulatedServer(self.subject, options.model or "simulated")
        shown = SimulatedServer(self.subject, server.model) if isolate_subject else server
        lease = ServerLease(host.guest, ev.GuestInfo("embedded", SERVER_PID), server, shown)
        lease.create_injector = lambda vector, _: SimulatedInjector(server, vector)
        return lease


def get_response_schema(request: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON schema that constrains the reply to `request`, or an empty one."""
    schema: dict[str, Any] = request.get("response_format", {}).get("json_schema", {}).get("schema", {})
    return schema.get("anyOf", [schema])[0]  # type: ignore[no-any-return]


def _count_tokens(text: str | bytes) -> int:
    return -(-len(text) // CHARACTERS_PER_TOKEN)


def build_response(request: dict[str, Any], reply: Reply, prompt_tokens: int) -> dict[str, Any]:
    """Return a chat completion with the part of `reply` that fits in the request's `max_tokens`."""
    reasoning = (reply.reasoning or DEFAULT_REASONING) if request["enable_thinking"] else ""
    content, arguments = reply.content, ""
    if schema := get_response_schema(request):
        content = json.dumps(_constrain_reply(reply, schema))
    elif reply.command is not None and request.get("tools"):
        arguments = json.dumps({"command": reply.command})
    parts, remaining_tokens = [], request["max_tokens"]
    for text, markup_tokens in ((reasoning, 0), (content, 0), (arguments, CALL_MARKUP_TOKENS if arguments else 0)):
        remaining_tokens = max(remaining_tokens - markup_tokens, 0)
        parts.append(text[: remaining_tokens * CHARACTERS_PER_TOKEN])
        remaining_tokens -= _count_tokens(parts[-1])
    calls = [{"type": "function", "function": {"name": "shell", "arguments": parts[2]}}] if parts[2] else []
    message = {"role": "assistant", "reasoning_content": parts[0], "content": parts[1], "tool_calls": calls}
    finish_reason = "length" if parts != [reasoning, content, arguments] else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": request["max_tokens"] - remaining_tokens}
    choice = {"message": message, "finish_reason": finish_reason}
    if reply.probabilities and reply.content and request.get("logprobs"):
        choice["logprobs"] = _build_logprobs(parts[1], reply.content, reply.probabilities)
    return {"choices": [choice], "usage": usage}


def _build_logprobs(content: str, answer: str, probabilities: dict[str, float]) -> dict[str, Any]:
    """Return logprobs for `content` in which `answer` is one token, with `probabilities` as its alternatives."""
    top = [{"token": text, "logprob": log(probability)} for text, probability in probabilities.items() if probability]
    tokens = filter(None, content.partition(answer))
    return {"content": [{"token": text, "top_logprobs": top if text == answer else []} for text in tokens]}


def _constrain_reply(reply: Reply, schema: dict[str, Any]) -> object:
    """Return the value closest to `reply` that satisfies `schema`, which describes an answer or a shell call."""
    if "enum" in schema:
        return _select_closest(reply.content, schema["enum"])
    command = reply.command or "true"
    allowed = schema["properties"]["arguments"]["properties"]["command"].get("enum", [command])
    return {"name": "shell", "arguments": {"command": _select_closest(command, allowed)}}


def _select_closest(text: str, allowed: list[str]) -> str:
    return text if text in allowed else (get_close_matches(text, allowed, n=1) or allowed)[0]
