"""Checks before a run: detect a server's capabilities, and refuse a server that cannot honour the run's options.

A server that renders prompts is checked by rendering the run's shapes of request. Other servers receive trial requests.
"""

import time
from collections.abc import Iterable

import httpx
import msgspec
from msgspec.structs import replace

from es_harness.errors import UnavailableError
from es_harness.protocol.chat.request import get_explicit_samplers
from es_harness.protocol.events import ServerInfo
from es_harness.protocol.options import Options, format_flag
from es_harness.protocol.registry import Registry
from es_harness.servers import negotiation, response_parser, template_checks, thinking, trials
from es_harness.servers.client import ModelClient, parse_retry_after
from es_harness.servers.providers import model_names, openai_compatible
from es_harness.servers.providers.base import ModelListing
from es_harness.servers.providers.registry import DIALECTS
from es_harness.servers.trials import Trial, TrialCache, TrialSender
from replay.errors import Refused

READY_TIMEOUT_SECONDS = 120
SHORT_TRIAL = Trial("", negotiation.GREETING, thinking=False)
FORCED_COMMAND = "echo 7391"
"""The command that a trial's response schema requires. A reply contains it only if the server enforces the schema."""


def detect_capabilities(client: ModelClient, model: str | None) -> ServerInfo:
    """Return the server's properties that do not depend on run options."""
    listing = fetch_model_listing(client)
    dialect = next(candidate for candidate in DIALECTS if candidate.matches_server(client, listing))
    server = dialect.describe_server(client, listing, model)
    server = replace(server, dialect=dialect.name, verified=dialect is not openai_compatible.DIALECT)
    server = replace(server, tokenizes=bool(dialect.tokenize_text(client, server, "trial", False)))
    server = template_checks.detect_template_behavior(client, server)
    if dialect.drops_oldest_messages and not server.renders:
        raise UnavailableError(
            f"{client.url} renders no prompt, so dropped messages would be undetectable: see the server's log"
        )
    return thinking.detect_unprompted_thinking(TrialSender(client, Options(top_logprobs=0), TrialCache()), server)


def fetch_model_listing(client: ModelClient) -> ModelListing:
    """Return the server's models, if it lists them, retrying for up to `READY_TIMEOUT_SECONDS` while it is loading."""
    deadline = time.monotonic() + READY_TIMEOUT_SECONDS
    try:
        while (
            response := client.send_request(f"{client.url}/models")
        ).status_code in response_parser.RETRYABLE_STATUS_CODES:
            delay_seconds = parse_retry_after(response) or trials.RETRY_DELAY_SECONDS
            if time.monotonic() + delay_seconds > deadline:
                raise UnavailableError(
                    f"{client.url} returned HTTP {response.status_code}: retry when the server is ready"
                )
            time.sleep(delay_seconds)
    except httpx.HTTPError as error:
        raise trials.make_connection_error(client, str(error) or type(error).__name__) from None
    try:
        return model_names.parse_model_listing(response.json())
    except ValueError:
        return {}


def validate_server(
    client: ModelClient,
    server: ServerInfo,
    options: Options,
    inapplicable_options: set[str],
    registry: Registry,
    *,
    probes_only: bool = False,
    cache: TrialCache | None = None,
) -> ServerInfo:
    """Validate `options` against the detected `server`, and return the description that the run records.

    `inapplicable_options` are not checked. With `probes_only`, the server receives no conversation, so only its
    acceptance of a single message is checked.
    """
    samplers = get_explicit_samplers(options)
    if unsupported_flags := [
        format_flag(name) for name in samplers if name not in server.effective_conventions.sampler_keys
    ]:
        raise Refused(f"{client.url} may not support {unsupported_flags[0]}: omit the option, or set it on the server")
    if server.verified and "reasoning_effort" in msgspec.json.decode(options.extra_body or "{}"):
        raise Refused("`reasoning_effort` in --extra-body would override --thinking: use --reasoning-effort")

    def iter_trials(variant: ServerInfo) -> Iterable[Trial]:
        if probes_only:
            return [SHORT_TRIAL._replace(label="in a probe", tools=())]
        return trials.iter_run_trials(variant, options, inapplicable_options, registry)

    sender = TrialSender(client, options, cache or TrialCache())
    if not server.verified:
        thinking.prefetch_first_switch(sender, server)
        server = thinking.detect_switch(sender, negotiation.identify_server(sender, server))
    elif not server.managed:  # Only a reply shows, for example, whether the tool-call parser is enabled.
        server = negotiation.send_first_trial(sender, [server], SHORT_TRIAL)
    if not probes_only:
        _check_thinking_options(server, options, inapplicable_options)
        if options.reasoning_effort:
            server = thinking.apply_effort(sender, server, options.reasoning_effort)
    if not server.verified:
        server = negotiation.negotiate_format(sender, server, iter_trials)
    elif server.renders and not probes_only:
        template_checks.check_template(client, server, options, iter_trials(server))
    if not probes_only:
        server = _verify_forcing(sender, server, inapplicable_options)
    return replace(server, samplers=server.samplers | samplers, chosen_samplers=tuple(samplers))


def _check_thinking_options(server: ServerInfo, options: Options, inapplicable_options: set[str]) -> None:
    if server.thinking not in ("always", "never"):
        return
    always_thinks = server.thinking == "always"
    cause = f"{server.model} has no thinking switch and {server.thinking} thinks"
    for name in ("practice_thinking", "bootstrap_thinking", "thinking", "question_thinking"):
        if name not in inapplicable_options and getattr(options, name) not in (None, always_thinks):
            raise Refused(f"{cause}: pass {format_flag(name)} {str(always_thinks).lower()}, or use another model")


def _verify_forcing(sender: TrialSender, server: ServerInfo, inapplicable_options: set[str]) -> ServerInfo:
    """Return `server`, with `forcing` set to "none" if the run needs a response schema that the server ignores.

    Raise Refused if `force_choices` applies and the server enforces no schema.
    """
    options = sender.options
    forces_choices = options.force_choices and "force_choices" not in inapplicable_options
    forces_calls = options.force_calls != "never" and "force_calls" not in inapplicable_options
    if server.forcing == "schema" and (forces_choices or forces_calls or (options.ask and options.constrain_answers)):
        trial = SHORT_TRIAL._replace(thinking=server.thinking == "always", forced_command=FORCED_COMMAND)
        if server.managed:
            is_enforced = template_checks.is_response_schema_read(sender.client, server, trial)
        else:
            server = _check_reasoning_budget(sender, server, trial)
            is_enforced = _is_schema_enforced(sender, server, trial)
        server = server if is_enforced else replace(server, forcing="none")
    if forces_choices and server.forcing != "schema":
        raise Refused(f"{sender.client.url} cannot constrain a reply by a JSON schema: omit --force-choices true")
    return server


def _check_reasoning_budget(sender: TrialSender, server: ServerInfo, trial: Trial) -> ServerInfo:
    """Return `server`, with `reasoning_budget_key` set to None if the server rejects `trial` with thinking on.

    For example, vLLM rejects that field when it has no reasoning parser. llama.cpp ignores unknown fields.
    """
    if (
        server.dialect == "llama.cpp"
        or server.thinking == "never"
        or not server.effective_conventions.reasoning_budget_key
    ):
        return server
    is_rejected = trials.describe_rejection(sender.send(server, trial._replace(thinking=True)))
    return negotiation.apply_changes(server, {"reasoning_budget_key": None}) if is_rejected else server


def _is_schema_enforced(sender: TrialSender, server: ServerInfo, trial: Trial) -> bool:
    reply = trials.get_reply(sender.send(server, trial))
    if reply and trial.thinking and reply.finish_reason == "length" and not (reply.calls or reply.content.strip()):
        return True  # The reasoning used the whole budget, so the reply does not contradict the schema.
    return bool(reply and reply.calls and FORCED_COMMAND in reply.calls[0].function.text)
