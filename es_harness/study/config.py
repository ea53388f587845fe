"""Parse and validate a study file."""

from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from es_harness.plugin import load_plugins
from es_harness.protocol.contrasts import DeclaredContrast, validate_contrasts
from es_harness.protocol.events import Boundary
from es_harness.protocol.injection import format_injection, parse_injection
from es_harness.protocol.options import FILE_OPTIONS, LIST_OPTIONS, OPTION_FIELDS, split_list_option
from es_harness.protocol.registry import Registry
from es_harness.protocol.resolution import parse_options
from es_harness.protocol.study_events import Setting
from es_harness.runtime.input_files import split_assignment
from es_harness.runtime.run_factory import RUN_ID_PATTERN
from es_harness.user_files import read_toml, to_portable_path
from replay.errors import Refused

RUN_LIMIT = 100_000
RESERVED_OPTION_ERRORS = {
    "seed": "each run's seed is derived from the top-level `seed`",
    "donor": "the study assigns donors",
}
FILE_MAPPING_OPTIONS = ("edit", "plant")

Settings = dict[str, Setting]


class StudyFile(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(max_length=100)]
    repeats: Annotated[int, Meta(ge=1)]
    options: dict[str, Any] = {}
    factors: dict[str, Any] = {}
    prefixes: Annotated[int, Meta(ge=1)] | Annotated[list[str], Meta(min_length=1)] | None = None
    fork_at: Literal["handoff", "before-records", "continuation", "question"] | None = None
    share_prefixes: list[str] = []
    scripted_decoy: bool = False
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    primary_outcome: str | None = None
    measures: str | None = None
    plugin: list[str] = []
    contrasts: tuple[DeclaredContrast, ...] = ()
    max_total_tokens: Annotated[int, Meta(ge=1)] | None = None

    @property
    def fork_boundary(self) -> Boundary | None:
        """The latest boundary at which a fork can start."""
        stage = "handoff" if self.fork_at == "before-records" else self.fork_at
        return Boundary(stage, 0) if stage else None

    def get_option_values(self, option: str) -> list[str]:
        """Return every value of the text option `option`, from either [options] or [factors]."""
        return [self.options[option]] if option in self.options else self.factors.get(option, [])

    def get_list_items(self, option: str) -> list[str]:
        """Return the distinct items in every value of the list option `option`."""
        return list(dict.fromkeys(split_list_option(",".join(self.get_option_values(option)))))

    @property
    def measure_files(self) -> list[str]:
        return [self.measures] if self.measures else []


def load_study_file(path: Path, registry: Registry) -> StudyFile:
    data = read_toml(path)
    if isinstance(data.get("plugin"), str):
        data["plugin"] = [data["plugin"]]
    try:
        study = msgspec.convert(data, StudyFile, strict=False)
        study.plugin = [str(path.parent / Path(file).expanduser()) for file in study.plugin]
        _parse_options(study, path, load_plugins(study.plugin, registry))
        _validate_study(study)
        validate_contrasts(study.contrasts, study.factors)
    except (msgspec.ValidationError, Refused) as error:
        raise Refused(f"{path}: {str(error).replace('`$.', '`')}") from None
    if study.prefixes:
        study.fork_at = study.fork_at or "handoff"
    if study.measures:
        study.measures = str(path.parent / Path(study.measures).expanduser())
    return study


def _parse_options(study: StudyFile, path: Path, registry: Registry) -> None:
    def parse_setting(table: str, name: str, value: object) -> Any:
        try:
            if name in StudyFile.__struct_fields__ and name not in OPTION_FIELDS:
                raise Refused("this is a top-level key: move it above the first table")
            parsed = parse_options({name: value}, registry)[name]
            if name in RESERVED_OPTION_ERRORS or (parsed is None and name not in (*LIST_OPTIONS, "inject")):
                raise Refused(RESERVED_OPTION_ERRORS.get(name, "the value is empty"))
            return _resolve_file_paths(path.parent, name, parsed)
        except Refused as error:
            raise Refused(f"`{table}.{name}`: {error}") from None

    study.options = {name: parse_setting("options", name, value) for name, value in study.options.items()}
    for name, levels in study.factors.items():
        if not isinstance(levels, list) or not levels:
            raise Refused(f"`factors.{name}` must be a list of values; put a single value under [options]")
        study.factors[name] = [parse_setting("factors", name, level) for level in levels]
        if len(set(study.factors[name])) < len(levels):
            raise Refused(f"`factors.{name}` lists a value twice: remove the duplicate from {levels}")
        if name in study.options:
            raise Refused(f"`{name}` is under both [options] and [factors]: remove one")

    def parse_level(name: str, level: object) -> Any:
        return parse_setting("contrasts", name, level) if name in study.factors else level

    study.contrasts = tuple(
        msgspec.structs.replace(
            contrast,
            compare={name: tuple(parse_level(name, x) for x in pair) for name, pair in contrast.compare.items()},
            where={name: parse_level(name, level) for name, level in contrast.where.items()},
        )
        for contrast in study.contrasts
    )


def _resolve_file_paths(directory: Path, name: str, value: object) -> object:
    """Return `value` with its relative file paths resolved against `directory`."""
    if name in FILE_OPTIONS and (file := directory / Path(str(value)).expanduser()).is_file():
        return to_portable_path(file.resolve())
    if name in FILE_MAPPING_OPTIONS:
        pairs = (split_assignment(name, item) for item in split_list_option(str(value or "")))
        return ",".join(f"{target}={to_portable_path(directory / Path(file).expanduser())}" for target, file in pairs)
    if name == "inject" and value:
        path, scale = parse_injection(str(value))
        return format_injection(to_portable_path(directory / Path(path).expanduser()), scale)
    return "" if value is None else value


def _validate_study(study: StudyFile) -> None:
    if not RUN_ID_PATTERN.fullmatch(study.name):
        raise Refused(f"`name` {study.name!r} may contain only letters, digits, dots, dashes and underscores")
    for key in ("fork_at", "share_prefixes"):
        if getattr(study, key) and not study.prefixes:
            raise Refused(f"`{key}` needs `prefixes`: set `prefixes`, or remove `{key}`")
    if not study.prefixes and {"edit", "drop", "inject"} & {*study.options, *study.factors}:
        raise Refused("`edit`, `drop` and `inject` change a prefix, so they need `prefixes`")
    if unknown_names := [name for name in study.share_prefixes if name not in study.factors]:
        raise Refused(f"`share_prefixes` has {unknown_names[0]}, which is not under [factors]")
    check_run_count(study, study.prefixes if isinstance(study.prefixes, int) else 1)


def check_run_count(study: StudyFile, prefix_count: int) -> None:
    run_count = study.repeats * prefix_count * prod(map(len, study.factors.values()))
    if run_count > RUN_LIMIT:
        raise Refused(f"`repeats`, `prefixes` and `factors` produce {run_count} runs, but the limit is {RUN_LIMIT}")
