"""Build a study's cells: the distinct combinations of its factor levels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from es_harness.protocol.applicability import get_inapplicable_options
from es_harness.protocol.options import DEFAULTS, Options, split_list_option
from es_harness.protocol.registry import Registry
from es_harness.protocol.resolution import resolve_options
from es_harness.protocol.study_events import NOT_APPLICABLE, Setting
from es_harness.protocol.wording import Question, Wording
from es_harness.study.config import Settings, StudyFile
from replay.errors import Refused


class Inheritance(NamedTuple):
    """The options that a run inherits, and the names of the options that must not be derived again."""

    options: Options = DEFAULTS
    explicit: Collection[str] = ()


@dataclass(frozen=True)
class Cell:
    index: int
    """Index in the Cartesian product of the factor levels."""
    levels: Settings
    settings: Settings
    """Every option that the study file sets for this cell's runs."""
    needs_donor: bool
    resolved: list[Options]
    """The cell's resolved options: one entry for each existing prefix, or a single entry based on the defaults.

    They are used only for validation, and are not stored in the plan.
    """
    wording: Wording

    @property
    def inapplicable_factors(self) -> tuple[str, ...]:
        return tuple(name for name, level in self.levels.items() if level == NOT_APPLICABLE)


def build_cells(
    study: StudyFile, existing: Sequence[Inheritance], wordings: dict[str, Wording], registry: Registry
) -> list[Cell]:
    """Return the cells of `study`, merging combinations that differ only in inapplicable factors."""
    # Without `observe`, a model that makes no tool call would never read from the signal source.
    common_settings: Settings = {"observe": True} if "signals" in study.factors else {}
    common_settings |= study.options
    bases = existing or [Inheritance()]

    def build_cell(index: int, levels: Settings) -> Cell:
        # An inapplicable factor keeps the value of an existing prefix. A new prefix may have another cell's level.
        unset = {name: None if existing else getattr(DEFAULTS, name) for name in levels}
        values = {name: unset[name] if level == NOT_APPLICABLE else level for name, level in levels.items()}
        settings = common_settings | {name: value for name, value in values.items() if value is not None}
        if existing and study.scripted_decoy and settings.get("signals") == "decoy":
            settings["donor"] = ""
        wording = wordings[str(settings.get("wording", ""))]
        try:
            takes_donor = _needs_donor(study, settings, wording, registry)
            given = settings | ({"donor": "assigned"} if takes_donor else {})
            resolved = [resolve_options(given, *base, registry) for base in bases]
        except Refused as error:
            location = ", ".join(f"`factors.{name}` = {level}" for name, level in levels.items()) or "`options`"
            raise Refused(f"with {location}: {error}") from None
        return Cell(index, levels, settings, takes_donor, resolved, wording)

    combinations = [dict(zip(study.factors, values, strict=True)) for values in product(*study.factors.values())]
    normalized = [_mask_inapplicable_levels(levels, common_settings, bases, registry) for levels in combinations]
    for name in study.factors:
        if all(levels[name] == NOT_APPLICABLE for levels in normalized):
            for levels in combinations:  # Prefer the option's validation error, which names the missing option.
                build_cell(0, levels)
            raise Refused(f"`factors.{name}` has no effect on the model's input in any cell: remove it")
    first_indices: dict[tuple[Setting, ...], int] = {}
    for index, levels in enumerate(normalized):
        first_indices.setdefault(tuple(levels.values()), index)
    return [build_cell(index, normalized[index]) for index in first_indices.values()]


def _mask_inapplicable_levels(
    levels: Settings, common_settings: Settings, bases: Sequence[Inheritance], registry: Registry
) -> Settings:
    """Return `levels` with NOT_APPLICABLE for each factor that has no effect on any of `bases`."""
    inapplicable_names = set(levels)
    for base in bases:
        # `resolve_options` would refuse the inapplicable levels that this function detects.
        options = replace(base.options, **common_settings | levels)
        if options.prospective_control or "scaffold_depth" not in {*base.explicit, *common_settings, *levels}:
            options = replace(options, scaffold_depth="request" if options.prospective_control else "runtime")
        inapplicable_names &= get_inapplicable_options(registry, options)
    return {name: NOT_APPLICABLE if name in inapplicable_names else level for name, level in levels.items()}


def _needs_donor(study: StudyFile, settings: Settings, wording: Wording, registry: Registry) -> bool:
    question_names = split_list_option(str(settings.get("ask", "")))
    if unknown := [name for name in question_names if name not in wording.questions]:
        raise Refused(f"the wording has no question named {unknown[0]!r}; it has {', '.join(wording.questions)}")
    is_yoked = settings.get("budget_feedback") == "yoked"
    if is_yoked and study.fork_at in ("continuation", "question"):
        raise Refused(
            f"`fork_at` is {study.fork_at}, but yoked feedback starts before the {study.fork_at}:"
            " set `fork_at` to handoff"
        )
    if study.fork_at == "question":  # The questions concern the records that the parent displayed.
        if isinstance(study.prefixes, int):
            _check_question_prefix(settings, [wording.questions[name] for name in question_names])
        return False
    donor_use = registry.get_source(str(settings.get("signals", "live"))).donor
    for_signals = donor_use == "needed" or (donor_use == "optional" and not study.scripted_decoy)
    for_question = any(wording.questions[name].shows_pair for name in question_names)
    if donor_use == "optional" and (for_question or is_yoked) and not for_signals:
        cause = "`ask` has a question that shows two records and so" if for_question else "yoked feedback"
        raise Refused(f"{cause} needs a donor: remove `scripted_decoy`")
    return for_signals or for_question or is_yoked


def _check_question_prefix(settings: Settings, questions: Sequence[Question]) -> None:
    """Raise Refused unless a study can record a prefix for a cell with `settings` that forks at its `questions`."""
    if not questions:
        raise Refused('`fork_at = "question"` needs `ask` in every cell')
    if settings.get("signals", "live") != "live" or any(question.shows_pair for question in questions):
        raise Refused(
            '`fork_at = "question"` records only live prefixes with no donor: for other `signals` or a question that'
            ' shows two records, record the runs in another study and set `prefixes = ["NAME-*"]`'
        )
