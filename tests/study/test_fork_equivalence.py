"""A study's arm is the fork that `fork` makes, and arms share a prefix only if their levels cannot affect it."""

from contextlib import chdir, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec import inspect

from es_harness import Harness, Refused
from es_harness.protocol import events as ev
from es_harness.protocol.builtin import BUILTIN_REGISTRY
from es_harness.protocol.options import OPTION_FIELDS
from es_harness.study.cells import build_cells
from es_harness.study.config import StudyFile
from es_harness.study.prefixes import ARM_ONLY_OPTIONS, get_prefix_factors
from es_harness.user_files import load_wording
from tests.support.helpers import GUIDED
from tests.support.studies import create_simulation, get_arms, run_simulated_study, write_design

SHORT_PRACTICE = GUIDED | {"practice_steps": 2, "max_steps": 1, "temperature": 0.7}
PREFIX_SETTINGS = [
    {},
    {"plant": "note=first.txt"},
    {"scaffold_depth": "request", "bootstrap_thinking": True},
    {"scaffold_depth": "request", "thinking": True, "plant": "note=first.txt"},
    {"prospective_control": True},
]
FACTORS = {
    "max_tokens": [64, 128],
    "signals": ["live", "decoy", "recorded"],
    "edit": ["", "practice:1:reply=first.txt", "practice:1:result=second.txt"],
    "drop": ["", "practice:1:reply"],
    "plant": ["note=first.txt", "note=second.txt"],
    "thinking": [False, True],
    "handoff_reasoning": ["keep", "drop"],
    "free_turns": [0, 1],
}


@st.composite
def generate_designs(draw):
    fork_at = draw(st.sampled_from(["handoff", "before-records", "continuation", "question"]))
    is_existing = draw(st.booleans())
    prefixes = draw(st.lists(st.sampled_from(PREFIX_SETTINGS), min_size=1, max_size=2 if is_existing else 1))
    if fork_at == "question":
        return fork_at, is_existing, prefixes, {"question_tokens": [8, 16]}
    excluded = {"handoff_reasoning"} if is_existing and fork_at == "continuation" else set()
    excluded |= {"edit", "drop"} if fork_at == "before-records" else set()  # The first bout reads a record.
    excluded |= set() if is_existing else prefixes[0].keys()
    names = draw(st.lists(st.sampled_from(sorted(FACTORS.keys() - excluded)), min_size=1, max_size=2, unique=True))
    names = names[:1] if {"edit", "drop"} <= {*names} else names
    return fork_at, is_existing, prefixes, {name: FACTORS[name] for name in names}


def get_request_hashes(run):
    """Return the hash of each request to the subject and to the decoy."""
    return [(item.request.sha256, item.decoy and item.decoy.request.sha256) for item in run.state.exchanges]


@settings(max_examples=settings().max_examples // 2)
@given(generate_designs())
@example(("handoff", True, PREFIX_SETTINGS[2:4], {"signals": FACTORS["signals"]}))
@example(("handoff", False, [PREFIX_SETTINGS[1]], {"edit": FACTORS["edit"]}))
@example(("continuation", False, [{"scaffold_depth": "request"}], {"thinking": FACTORS["thinking"]}))
@example(("question", False, [{"scaffold_depth": "request"}], {"free_turns": [0, 1], "thinking": [False, True]}))
def test_each_arm_sends_the_requests_of_the_equivalent_fork(generated):
    fork_at, is_existing, prefix_settings, factors = generated
    simulation = create_simulation()
    with TemporaryDirectory() as directory, chdir(directory), Harness("runs.sqlite") as harness:
        Path("first.txt").write_text("first")
        Path("second.txt").write_text("second")
        keys, options = {"prefixes": 1}, SHORT_PRACTICE | prefix_settings[0]
        options |= {"ask": "coupling"} if fork_at == "question" else {}
        if is_existing:
            keys, options = {"prefixes": ["pilot-*"], "share_prefixes": [*factors.keys() & {"plant"}]}, {}
            for seed, overrides in enumerate(prefix_settings):
                simulation.run(harness, f"pilot-{seed}", **SHORT_PRACTICE | overrides, seed=seed, ask="coupling")
        file = write_design(options=options, factors=factors, fork_at=fork_at, **keys)
        design = run_simulated_study(harness, simulation, file)
        for arm in get_arms(design):
            # The file's levels are looked up by index, since the design has absolute paths.
            levels = design.get_levels(arm)
            flags = {name: factors[name][design.factors[name].index(level)] for name, level in levels.items()}
            flags |= {"observe": True} if "signals" in factors else {}
            flags |= {name: arm.options[name] for name in ("seed", "donor") if name in arm.options}
            if not is_existing:
                flags.pop("plant", None)  # The prefix has it.
            fork = simulation.fork(harness, arm.parent, fork_at, **flags)
            assert get_request_hashes(harness.get(arm.run_id)) == get_request_hashes(fork)


def list_levels(name):
    """Return two or more valid values of the option `name`."""
    info = inspect.type_info(OPTION_FIELDS[name].type).type
    info = info.types[0] if isinstance(info, inspect.UnionType) else info
    match getattr(info, "type", info):
        case inspect.BoolType():
            return [False, True]
        case inspect.LiteralType(values):
            return list(values)
        case inspect.IntType(ge=minimum) | inspect.FloatType(ge=minimum):
            return [(minimum or 0) + 1, minimum or 0]
    return ["first", "second"]


BASE_SETTINGS = {
    "guided": GUIDED | {"practice_steps": 2},
    "guided with observing reads": GUIDED | {"practice_steps": 1, "scaffold_depth": "request", "observe": True},
    "controller": {"scaffold_style": "naturalistic"},
    "prospective control": {"scaffold_source": "none", "prospective_control": True, "scaffold_style": "naturalistic"},
}


@pytest.mark.parametrize("base", BASE_SETTINGS.values(), ids=BASE_SETTINGS)
def test_levels_that_share_a_prefix_cannot_produce_different_prefixes(harness, base):
    simulation, base = create_simulation(needs_user=True), base | {"max_steps": 1, "temperature": 0.7}
    wordings, is_identical = dict.fromkeys(["", "first", "second"], load_wording(None)), {}

    @cache
    def record_prefix(name, level):
        return simulation.run(harness, **base | {name: level, "seed": 1})

    def get_prefix_events(run, fork_at):
        end = next(point.position for point in run.checkpoints() if fork_at in point.names)
        # A probe's reply has a random ID, and its request is compared.
        ignored = ev.RunOpened | ev.Connected | ev.ModelReplied
        return [entry.event for entry in run.events[:end] if not isinstance(entry.event, ignored)]

    # The study assigns `seed` and `donor`. A prefix has none of ARM_ONLY_OPTIONS, and only a decoy reads `decoy_url`.
    for name in sorted(OPTION_FIELDS.keys() - {"seed", "donor", "decoy_url", *ARM_ONLY_OPTIONS}):
        options = {other: value for other, value in base.items() if other != name}
        levels = [level for level in list_levels(name) if level != "yoked"]
        for fork_at in ("before-records", "handoff", "continuation"):
            study, cells = StudyFile("s", 1, options, {name: levels}, prefixes=1, fork_at=fork_at), []
            with suppress(Refused):  # The factor is invalid or inapplicable with these options.
                cells = build_cells(study, [], wordings, BUILTIN_REGISTRY)
            if cells and not get_prefix_factors(study, cells, BUILTIN_REGISTRY):
                first, *others = (get_prefix_events(record_prefix(name, level), fork_at) for level in levels)
                is_identical[name, fork_at] = all(events == first for events in others)
    assert len(is_identical) >= 10
    assert [key for key in is_identical if not is_identical[key]] == []
