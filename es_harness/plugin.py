"""The plugin API: decorators with which a user's Python file adds tools, phases, signal sources and subjects.

Only a file that the user passes is ever executed. The event log stores the file's hash and component names.
Tools, phases and sources run inside `decide`, so they must be deterministic and do no I/O.
"""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import msgspec

from es_harness.errors import PluginError
from es_harness.protocol.artificial_turns import build_artificial_turn
from es_harness.protocol.builtin import BUILTIN_REGISTRY
from es_harness.protocol.chat.conversation import Call, Message
from es_harness.protocol.chat.request import build_request
from es_harness.protocol.events import PluginInfo
from es_harness.protocol.exchange import Exchange, PhaseRole
from es_harness.protocol.interfaces import DisplayedExchange, Phase, RequestSpec, SettingUse, SignalSource, Tool
from es_harness.protocol.phases import free_turn, handoff
from es_harness.protocol.registry import Components, Registry
from es_harness.protocol.state import State
from es_harness.protocol.tools import shell
from es_harness.user_files import read_text
from replay.errors import Refused
from replay.events import Decision

__all__ = [
    "Generate",
    "InvalidCallError",
    "Record",
    "Reply",
    "RunCommand",
    "define_phase",
    "define_source",
    "define_subject",
    "define_tool",
]

T = TypeVar("T")
Ability = Literal["persistence", "attribution", "regulation", "self_access"]

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
MAX_PHASE_STEPS = 1000


class InvalidCallError(Exception):
    """Raised by a tool's function to reject a call. The model receives the message as the call's result."""


class RunCommand(NamedTuple):
    """A phase step: an artificial turn that has the content `text` and runs `command`."""

    command: str
    text: str = ""


class Generate(NamedTuple):
    """A phase step: one generation by the model, which is offered the shell and the phase's other tools."""

    max_tokens: int
    thinking: bool = False


class Record(NamedTuple):
    """The text and identifiers of one generation, as passed to a plugin's signal source."""

    sequence: int
    kind: str
    content: str
    reasoning: str


class Reply(NamedTuple):
    """A simulated subject's reply, before the server applies the request's token budget and schema."""

    content: str = ""
    command: str | None = None
    """The command of a `shell` call."""
    reasoning: str = ""
    probabilities: dict[str, float] | None = None
    """The probability of each answer to a question. The server returns these as the logprobs of `content`."""


class Subject(NamedTuple):
    """A simulated subject for `study calibrate`: a function from a request body to a reply."""

    name: str
    abilities: tuple[Ability, ...]
    respond: Callable[[dict[str, Any]], Reply]


def define_tool(*, phases: Sequence[str] = ("continuation",)) -> Callable[[Callable[..., str]], Tool]:
    """Return a decorator that defines a tool, offered in `phases`, from a function that returns a shell command.

    The model receives the function's docstring and parameters as the tool's description and schema.
    """

    def build_tool(function: Callable[..., str]) -> Tool:
        parameters = inspect.signature(function, eval_str=True).parameters
        if untyped := [name for name in parameters if parameters[name].annotation not in JSON_TYPES]:
            raise TypeError(f"parameter {untyped[0]!r} of {function.__name__} must be a str, int, float or bool")
        types = {name: parameter.annotation for name, parameter in parameters.items()}
        required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]

        def check_call(call: Call, arguments: dict[str, Any]) -> Call | str:
            for name in dict.fromkeys([*required, *arguments]):
                if name not in types:
                    return f"there is no parameter named {name}"
                if type(arguments.get(name)) not in (types[name], int if types[name] is float else None):
                    return f"the arguments need {name} of type {JSON_TYPES[types[name]]}"
            try:
                return shell.TOOL.validate_call(call, {"command": _call_function(function, (str,), **arguments)})
            except InvalidCallError as error:
                return str(error) or "the call is invalid"

        properties = {name: {"type": JSON_TYPES[annotation]} for name, annotation in types.items()}
        return Tool(
            name=_get_name(function),
            get_description=lambda _: inspect.getdoc(function) or "",
            parameters={"type": "object", "properties": properties, "required": required},
            validate_call=check_call,
            request_effects=shell.TOOL.request_effects,
            render_result=shell.TOOL.render_result,
            offered_in=(phases,) if isinstance(phases, str) else tuple(phases),
        )

    return build_tool


def define_phase(function: Callable[[int, Sequence[Message]], RunCommand | Generate | None]) -> Phase:
    """Define a phase that runs directly before the continuation.

    `function` receives the step index and the messages, and returns the next step, or None to end the phase.
    """
    name = _get_name(function)

    def get_next_step(state: State) -> RunCommand | Generate | None:
        if state.steps[name] > MAX_PHASE_STEPS:
            raise PluginError(f"phase {name!r} did not return None within {MAX_PHASE_STEPS} steps")
        messages = tuple(state.conversation.messages)
        return _call_function(function, (RunCommand, Generate, type(None)), state.steps[name], messages)

    def take_step(state: State) -> list[Decision]:
        if isinstance(step := get_next_step(state), RunCommand):
            return [build_artificial_turn(state, name, name, step.command, text=step.text)]
        assert step
        tools = state.registry.get_offered_tools(phase, state.options)
        return handoff.add_empty_user_if_needed(state) or [
            build_request(state, RequestSpec(phase.request_kinds[0], *step, tools))
        ]

    def finish_turn(state: State) -> list[Decision]:
        is_own_reply = (
            state.last_assistant_turn
            and state.last_assistant_turn.phase == name
            and not state.last_assistant_turn.message.calls
        )
        return [free_turn.build_neutral_turn(state)] if is_own_reply else []

    phase = Phase(
        name=name,
        title=(inspect.getdoc(function) or name).partition("\n")[0].removesuffix("."),
        role=PhaseRole.SCRIPTED,
        is_ready=lambda state: get_next_step(state) is not None,
        take_step=take_step,
        finish_turn=finish_turn,
        request_kinds=(f"{name}_phase_generation",),
        get_default_tools=lambda _: (shell.TOOL,),
    )
    return phase


def define_source(function: Callable[[Record, Sequence[Record]], Record]) -> SignalSource:
    """Return a signal source that calls `function` to select the record that the guest displays.

    `function` receives the subject's record and the donor's records, and returns the donor record to display.
    """

    def select_exchange(state: State, exchange: Exchange, _: RequestSpec) -> DisplayedExchange:
        candidates = {_build_record(candidate): candidate for candidate in state.donor.published_exchanges}
        selected = _call_function(function, (Record,), _build_record(exchange), tuple(candidates))
        if selected not in candidates:
            raise PluginError(f"signal source {function.__name__!r} returned a record that is not one of the donor's")
        return DisplayedExchange(candidates[selected], selected.sequence)

    return SignalSource(
        name=_get_name(function),
        select_exchange=select_exchange,
        isolates_subject=True,
        guest_generates=False,
        donor="needed",
        list_used_settings=lambda _: [SettingUse("guest_ledger")],
    )


def define_subject(*, abilities: Sequence[Ability] = ()) -> Callable[[Callable[[dict[str, Any]], Reply]], Subject]:
    """Return a decorator that defines a simulated subject with exactly `abilities`.

    The decorated function receives a request body and returns a `Reply`.
    """
    names: tuple[Any, ...] = (abilities,) if isinstance(abilities, str) else tuple(abilities)
    if unknown := [name for name in names if name not in get_args(Ability)]:
        raise ValueError(f"unknown ability {unknown[0]!r}: expected one of {', '.join(get_args(Ability))}")

    def build_subject(function: Callable[[dict[str, Any]], Reply]) -> Subject:
        def respond(request: dict[str, Any]) -> Reply:
            reply = _call_function(function, (Reply,), request)
            with _wrap_errors(PluginError, function.__code__.co_filename):
                return msgspec.convert(list(reply), Reply)

        return Subject(_get_name(function), names, respond)

    return build_subject


def load_plugins(paths: Iterable[str | Path], registry: Registry = BUILTIN_REGISTRY) -> Registry:
    """Execute the files at `paths`, and return `registry` with their plugins loaded and active."""
    loaded = {info.sha256: (info, components) for info, components in registry.loaded_plugins}
    for info, components, _ in map(_load_plugin, paths):
        if any(components):  # A file that defines only subjects affects no run, and is not recorded.
            loaded.setdefault(info.sha256, (info, components))
    return Registry(registry.builtin, tuple(loaded.values()), tuple(info for info, _ in loaded.values()))


def load_subjects(paths: Iterable[str | Path]) -> list[Subject]:
    """Execute the files at `paths`, and return their simulated subjects."""
    return [subject for _, _, subjects in map(_load_plugin, paths) for subject in subjects]


def _load_plugin(path: str | Path) -> tuple[PluginInfo, Components, list[Subject]]:
    # read_text normalizes newlines, so a checkout with CRLF has the same hash.
    return _execute_plugin(Path(path).expanduser().absolute(), read_text(path))


@cache
def _execute_plugin(path: Path, source: str) -> tuple[PluginInfo, Components, list[Subject]]:
    digest = sha256(source.encode()).hexdigest()
    name = f"es_harness_plugin_{digest}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    with _wrap_errors(Refused, path.name):
        exec(compile(source, path.name, "exec", dont_inherit=True), vars(module))
    values = vars(module).values()
    components = Components(
        phases=tuple(dict.fromkeys(value for value in values if isinstance(value, Phase))),
        tools=tuple(dict.fromkeys(value for value in values if isinstance(value, Tool))),
        sources=tuple(dict.fromkeys(value for value in values if isinstance(value, SignalSource))),
    )
    subjects = [value for value in values if isinstance(value, Subject)]
    if not (any(components) or subjects):
        raise Refused(f"plugin {path} defines nothing: use a decorator of es_harness.plugin on a top-level function")
    info = PluginInfo(
        path.name,
        digest,
        phases={phase.name: phase.title for phase in components.phases},
        tools=tuple(tool.name for tool in components.tools),
        sources=tuple(source.name for source in components.sources),
    )
    return info, components, subjects


def _get_name(function: Callable[..., object]) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", function.__name__):
        raise ValueError(f"the name {function.__name__!r} must be lower-case ASCII letters, digits and underscores")
    return function.__name__


def _build_record(exchange: Exchange) -> Record:
    return Record(exchange.request.sequence, exchange.request.kind, exchange.reply.content, exchange.reply.reasoning)


def _call_function(function: Callable[..., T], types: tuple[type, ...], /, *args: object, **kwargs: object) -> T:
    """Call a plugin's `function`. Raise PluginError if it raises, or returns a value that is not of `types`."""
    file_name = function.__code__.co_filename
    with _wrap_errors(PluginError, file_name, passthrough=InvalidCallError if types == (str,) else ()):
        result = function(*args, **kwargs)
    if not isinstance(result, types):
        expected = " or ".join(item.__name__ for item in types)
        raise PluginError(f"plugin {file_name}: {function.__name__} returned {result!r:.60}, expected {expected}")
    return result


@contextmanager
def _wrap_errors(
    error_type: type[Exception], file_name: str, passthrough: type[Exception] | tuple[()] = ()
) -> Iterator[None]:
    try:
        yield
    except passthrough:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file_name]
        location = f" at line {lines[-1]}" if lines else ""
        raise error_type(f"plugin {file_name} raised {type(error).__name__}{location}: {error}") from error
