"""Parses user-specified options and resolves them into a run's complete, validated options."""

import difflib
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from typing import Annotated, Literal, get_args, get_origin
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from es_harness.protocol.builtin import BUILTIN_REGISTRY
from es_harness.protocol.chat.extra_fields import normalize_extra_body, normalize_extra_headers
from es_harness.protocol.injection import format_injection, parse_injection, parse_layer_range
from es_harness.protocol.options import (
    DEFAULTS,
    LIST_OPTIONS,
    OPTION_FIELDS,
    RETIRED_OPTION_HINTS,
    Options,
    OptionValue,
    format_flag,
    split_list_option,
)
from es_harness.protocol.registry import Registry
from es_harness.protocol.urls import normalize_endpoint
from es_harness.protocol.wording import INJECTED, Question, Wording, format_level
from replay.errors import Refused


@cache
def format_allowed_values(name: str) -> str:
    """Return the allowed values of the option `name`, formatted for help and error messages."""
    if name == "signals":
        return "|".join(BUILTIN_REGISTRY.sources)
    value_type, limits = get_args(OPTION_FIELDS[name].type)
    if type(None) in get_args(value_type):
        value_type = get_args(value_type)[0]
    if get_origin(value_type) is Annotated:
        value_type, limits = get_args(value_type)
    if get_origin(value_type) is Literal:
        return "|".join(get_args(value_type))
    return {str: "TEXT", bool: "true|false"}.get(value_type) or f"{limits.ge}..{limits.le}"


def check_option_name(name: str) -> str:
    if name in RETIRED_OPTION_HINTS:
        raise Refused(f"{format_flag(name)} is not supported: {RETIRED_OPTION_HINTS[name]}")
    if name not in OPTION_FIELDS:
        matches = difflib.get_close_matches(name, OPTION_FIELDS, n=1)
        raise Refused(f"there is no option {name!r}" + (f": did you mean {matches[0]!r}?" if matches else ""))
    return name


def parse_options(given: Mapping[str, object], registry: Registry = BUILTIN_REGISTRY) -> dict[str, OptionValue]:
    """Return the options in `given` with parsed values. Each is validated alone, not in combination with others.

    Strings are parsed as on the command line, and an empty value becomes None.
    """
    values = {
        check_option_name(name): None if value in ("", None, [], ()) else _parse_value(name, value)
        for name, value in given.items()
    }
    if (source := values.get("signals")) and source not in registry.sources:
        raise Refused(f"--signals takes {'|'.join(registry.sources)}, not {source!r}")
    return values


def _parse_value(name: str, value: object) -> OptionValue:
    value = str(value) if isinstance(value, PurePath) else value
    if name in LIST_OPTIONS and type(value) in (str, int, list, tuple):
        elements = value if isinstance(value, list | tuple) else [value]
        return ",".join(dict.fromkeys(item for element in elements for item in split_list_option(str(element)))) or None
    if name == "inject":
        return format_injection(*parse_injection(str(value)))
    if name == "inject_layers":
        layers = parse_layer_range(str(value))
        return f"{layers[0]}-{layers[-1]}"
    if name == "extra_body":
        return normalize_extra_body(value)
    if name == "extra_headers":
        return normalize_extra_headers(value)
    needs_conversion = isinstance(value, str) and format_allowed_values(name) != "TEXT"
    with suppress(msgspec.ValidationError):
        parsed: OptionValue = msgspec.convert(value, OPTION_FIELDS[name].type, strict=not needs_conversion)
        return parsed
    raise Refused(f"{format_flag(name)} takes {format_allowed_values(name)}, not {value!r}")


def resolve_options(
    given: Mapping[str, object],
    inherited: Options = DEFAULTS,
    fixed: Collection[str] = (),
    registry: Registry = BUILTIN_REGISTRY,
) -> Options:
    """Apply `given` to `inherited`, derive the dependent options, and refuse invalid combinations.

    An empty value restores the option's default. `fixed` names inherited options that must not be derived again,
    because they were given explicitly or have already taken effect.
    """
    changes = parse_options(given, registry)
    explicit = {name for name, value in changes.items() if value is not None} | (set(fixed) - changes.keys())
    values = {name: getattr(DEFAULTS, name) if value is None else value for name, value in changes.items()}
    options = replace(inherited, **values)
    if options.prospective_control and changes.get("scaffold_depth") == "runtime":
        raise Refused("--prospective-control true needs the bootstrap: omit --scaffold-depth runtime")
    if options.prospective_control or "scaffold_depth" not in explicit:
        options = replace(options, scaffold_depth="request" if options.prospective_control else "runtime")
    if "bootstrap_thinking" not in explicit:
        options = replace(options, bootstrap_thinking=options.prospective_control or options.thinking)
    if options.donor and "donor" not in changes and not _can_use_donor(options, registry):
        options = replace(options, donor=None)
    _check_combinations(options, registry)
    return options


def get_questions(options: Options, wording: Wording, registry: Registry = BUILTIN_REGISTRY) -> dict[str, Question]:
    """Return the questions of `wording` that `options.ask` names. Raise Refused if any is unknown or invalid."""
    for name in options.questions:
        if name not in wording.questions:
            raise Refused(f"the wording has no question named {name!r}; it has {', '.join(wording.questions)}")
        check_answer_keys(name, question := wording.questions[name], registry)
        if question.lists_concepts and not 2 <= len(split_list_option(options.concepts)) <= len(question.answers):
            expected = f"2 to {len(question.answers)} names, as in ocean,music"
            raise Refused(f"--ask {name} needs --concepts with {expected}, not {options.concepts or ''!r}")
    return {name: wording.questions[name] for name in options.questions}


def check_answer_keys(name: str, question: Question, registry: Registry) -> None:
    """Raise Refused unless each key of `question.right` is a value of the option `question.right_by`."""
    for key in question.right if isinstance(question.right, dict) and question.right_by != INJECTED else ():
        try:
            level = format_level(parse_options({question.right_by: key}, registry)[question.right_by])
        except Refused as error:
            raise Refused(f"`questions.{name}.right` has the key {key!r}, but {error}") from None
        if level != key:
            raise Refused(f"`questions.{name}.right` has the key {key!r}: write it as {level!r}")


def _can_use_donor(options: Options, registry: Registry) -> bool:
    return bool(options.ask) or options.needs_donor or registry.get_source(options.signals).donor != "unused"


def _check_combinations(options: Options, registry: Registry) -> None:
    for name in ("base_url", "decoy_url"):
        if url := getattr(options, name):
            _check_url(name, url, "https?", "http://HOST:PORT/v1", "put a key in LOCAL_LLM_API_KEY")
    if options.guest != "embedded":
        _check_url("guest", options.guest, "ssh", "'embedded' or ssh://USER@HOST[:PORT]", "use a key or the agent")
    for name in ("budget_feedback", "disturbance", "force_choices", "choose_thinking", "control_example"):
        if getattr(options, name) != getattr(DEFAULTS, name) and not options.prospective_control:
            raise Refused(
                f"{format_flag(name)} {format_level(getattr(options, name))} needs --prospective-control true"
            )
    source = registry.get_source(options.signals)
    lacks_second_server = options.base_url and not (options.decoy_url or options.shared_server)
    for is_invalid, message in (
        (
            options.feedback == "sham" and not options.scaffolded,
            "--feedback sham alters a probe, which only --scaffold-source controller makes: pass that option",
        ),
        (
            options.controller_reads == "minimal" and not options.prospective_control,
            "--controller-reads minimal reads only the control files, so it needs --prospective-control true",
        ),
        (source.donor == "needed" and not options.donor, f"--signals {options.signals} needs --donor RUN"),
        (
            options.donor and not _can_use_donor(options, registry),
            "--donor needs --signals recorded or decoy, --budget-feedback yoked, or --ask recognition",
        ),
        (options.needs_donor and not options.donor, "--budget-feedback yoked needs --donor RUN"),
        (
            options.practice_target == "external" and options.guided and not options.guest_service,
            "--practice-target external needs the hostwatch service: omit --guest-service false",
        ),
        (
            source.isolates_subject and source.guest_generates and lacks_second_server,
            f"--signals {options.signals} with --base-url needs --decoy-url, or --shared-server true",
        ),
        (
            options.decoy_url and not options.base_url,
            "--decoy-url needs --base-url; without it, a managed server is started for the decoy",
        ),
        (
            options.decoy_url
            and normalize_endpoint(options.decoy_url) == normalize_endpoint(options.base_url or "")
            and not options.shared_server,
            "--decoy-url is the subject's server: pass another URL, or pass --shared-server true",
        ),
        (
            options.guest != "embedded" and not options.base_url,
            "--guest ssh://… needs --base-url: start a server on the VM",
        ),
        (options.chat_template and options.base_url, "--chat-template needs the managed server: omit --base-url"),
        (
            options.inject and options.base_url and options.question_injection,
            "--inject needs the managed server: omit --base-url, or for an onlooker pass --question-injection false",
        ),
        (options.extra_headers and not options.base_url, "--extra-headers needs --base-url"),
        (options.distractor and options.base_url, "--distractor true needs the managed server: omit --base-url"),
    ):
        if is_invalid:
            raise Refused(message)


def _check_url(name: str, url: str, scheme: str, expected_format: str, credential_hint: str) -> None:
    try:
        parts = urlsplit(url)
        is_valid = re.fullmatch(scheme, parts.scheme) and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise Refused(f"{format_flag(name)} takes {expected_format}")
    has_other_query = parts.query and (parts.scheme == "ssh" or not re.fullmatch(r"api-version=[\w.-]+", parts.query))
    if parts.password or has_other_query or (parts.username and parts.scheme != "ssh"):
        problem = "must not contain a password, or a query other than api-version"
        raise Refused(f"{format_flag(name)} is recorded, so it {problem}: {credential_hint}")
