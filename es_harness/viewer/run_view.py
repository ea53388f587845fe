"""The view model of one run."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

import msgspec

from es_harness.analysis import ratings
from es_harness.analysis.audit import Finding, audit_run
from es_harness.analysis.reporting import formatting
from es_harness.projections.artifact.builder import summarize_signals
from es_harness.projections.artifact.schema import Signals
from es_harness.protocol import events as ev
from es_harness.protocol.exchange import PhaseRole
from es_harness.protocol.options import DEFAULTS
from es_harness.protocol.rating_events import Rating, RunRated
from es_harness.protocol.state import State
from es_harness.store.repository import Listing, RunRepository
from es_harness.store.run import Run
from es_harness.viewer.activity import Activity
from es_harness.viewer.cards import Card, ForkPoint, Label, Unabridged
from es_harness.viewer.formatting import format_identifier
from es_harness.viewer.search import highlight_matches
from es_harness.viewer.timeline import VIEWS, View
from es_harness.viewer.tool_results import build_unabridged_blocks
from replay.events import EventRef

MAX_COMPARED_FORKS = 5


class RunViewContext(NamedTuple):
    """Data about a run that is not in its events. An exported page has no `forks` and no `store_option`."""

    activity: Activity
    ratings: Sequence[RunRated]
    forks: Sequence[Listing] = ()
    store_option: str = ""

    def get_version(self, run: Run) -> str:
        """Return a token that changes whenever the page of `run` must be redrawn."""
        ratings_checksum = crc32(" ".join(rating.run_id for rating in self.ratings).encode())
        return f"{run.head.hash[:16]} {self.activity} {len(self.forks)} {ratings_checksum}"


def group_ratings_by_run(store: RunRepository) -> defaultdict[str, list[RunRated]]:
    by_run: defaultdict[str, list[RunRated]] = defaultdict(list)
    for (rated, _, _), events in ratings.load_current_ratings(store).items():
        by_run[rated.run] += events
    return by_run


class Tab(msgspec.Struct, frozen=True):
    name: str
    title: str


class RunView(msgspec.Struct, frozen=True):
    run_id: str
    version: str
    activity: Activity
    labels: list[Label]
    ratings: list[Label]
    """The ratings of the entire run."""
    model: str | None
    signals: Signals
    parent: EventRef | None
    options: list[str]
    general_findings: list[Finding]
    """The findings that have no position."""
    first_findings: list[Finding]
    """The first finding with a position, for each check."""
    tabs: list[Tab]
    view: str
    about: str
    cards: list[Card]


def build_run_view(
    run: Run,
    context: RunViewContext,
    view_name: str,
    search_text: str = "",
    views: Sequence[View] = VIEWS,
    findings: list[Finding] | None = None,
) -> RunView:
    """Build the view `view_name` of `run`. If `findings` is None, `run` is audited."""
    state, findings = run.state, audit_run(run.state) if findings is None else findings
    view = next((view for view in views if view.name == view_name), views[0])
    description, cards = view.build(run)
    _add_fork_points(cards, run, context)
    attach_findings(cards, findings)
    rating_labels = _build_rating_labels(run, context.ratings)
    for card in cards:
        card.labels += rating_labels[card.position] if card.position else []
    if search_text:
        _highlight_cards(cards, state, search_text)
    first_of_check: dict[str, Finding] = {}
    for finding in findings:
        if finding.position is not None:
            first_of_check.setdefault(finding.check, finding)
    return RunView(
        run_id=run.run_id,
        version=context.get_version(run),
        activity=context.activity,
        labels=_build_run_labels(run),
        ratings=rating_labels[None],
        model=state.connected.subject.name if state.connections else None,
        signals=summarize_signals(state),
        parent=state.opening.parent,
        options=_format_given_options(state),
        general_findings=[finding for finding in findings if finding.position is None],
        first_findings=list(first_of_check.values()),
        tabs=[Tab(tab.name, tab.title) for tab in views],
        view=view.name,
        about=description,
        cards=cards,
    )


def _build_run_labels(run: Run) -> list[Label]:
    if run.state.opening.imported:
        return [Label("imported")]
    if run.status != "incomplete" and run.termination:
        return [Label(format_identifier(run.termination), "bad" if run.status == "failed" else "plain")]
    return []


def _build_rating_labels(run: Run, events: Sequence[RunRated]) -> defaultdict[int | None, list[Label]]:
    """Return rating labels keyed by the position of the rated reply, or by None for the entire run."""
    labels = defaultdict(list)
    for event in events:
        rater = f"{event.rater} ({event.kind}, {'blind' if event.blind else 'not blind'})"
        stale = "" if event.rated.hash == run.head.hash else ", before the run was resumed"
        for rating in event.ratings:
            text = f"{format_identifier(event.scale)} {_format_rating(rating)}, by {rater}{stale}"
            labels[rating.position].append(Label(text, "question"))
    return labels


def _format_rating(rating: Rating) -> str:
    if rating.yes_or_no:
        return "yes" if rating.value else "no"
    return f"{rating.value:g}"


def _format_given_options(state: State) -> list[str]:
    """Return the non-default options that were given explicitly for this run or an ancestor."""
    given_names = {name for _, opening in state.openings for name in opening.given}
    return [
        f"{name} {formatting.format_setting(value)}"
        for name, value in msgspec.structs.asdict(state.options).items()
        if name in given_names and value not in (None, getattr(DEFAULTS, name))
    ]


def _add_fork_points(cards: list[Card], run: Run, context: RunViewContext) -> None:
    boundaries = dict(run.state.boundaries)
    for card in cards:
        if card.kind == "point" and card.position is not None:
            forks = [fork.run_id for fork in context.forks if fork.forked_at == card.position]
            command = _build_fork_command(run, card.position, boundaries[card.position])
            side_by_side = [run.run_id, *forks[:MAX_COMPARED_FORKS]]
            card.fork_point = ForkPoint(f"{command} {context.store_option}".strip(), forks, side_by_side)


def _build_fork_command(run: Run, position: int, boundary: ev.Boundary) -> str:
    run_id, options = run.run_id, run.options
    changes = (change for _, opening in run.state.openings for change in opening.changes)
    if any(not isinstance(change, ev.FilePlanted) and change.turn_at > position for change in changes):
        # `run` changed a turn after `position`, which a fork cannot inherit. Fork the ancestor that owns `position`.
        run_id, options = run.events[position].run, run.state.get_options_at(position)
    command = ["es-harness", "fork", run_id, "--at", str(position)]
    if run.state.registry.get_phase(boundary.stage).role is PhaseRole.UNASSISTED and boundary.step >= options.max_steps:
        command += ["--max-steps", str(boundary.step + DEFAULTS.max_steps)]  # The prefix used all of max_steps.
    return shlex.join(command)


def attach_findings(cards: list[Card], findings: list[Finding]) -> None:
    by_position = {card.position: card for card in cards}
    for finding in findings:
        if finding.position is not None and finding.position in by_position:
            by_position[finding.position].findings.append(finding)


def _highlight_cards(cards: list[Card], state: State, text: str) -> None:
    turns = {turn.position: turn for turn in state.turns}
    for card in cards:
        has_visible_match = highlight_matches(card.blocks, text)
        if card.unabridged and card.position is not None and not has_visible_match:
            card.unabridged = Unabridged(highlight_matches(build_unabridged_blocks(state, turns[card.position]), text))
