"""Convert the answers about an injection into log-odds. `analysis.injection_scores` compares them between arms.

A score needs a control arm: one run cannot separate its vector's effect from a bias towards a word or towards yes.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from math import log
from statistics import fmean

import msgspec

from es_harness.analysis.measures.definitions import OutcomeDefinition
from es_harness.protocol.answer_parsing import get_detection_limit
from es_harness.protocol.state import Answer, State
from es_harness.protocol.wording import Wording

MIN_PROBABILITY = 1e-4
"""The lower bound on an answer's probability, so that its logarithm is finite."""
FIRST_ANSWER = ""
"""The only key in the log-odds of a yes-or-no question."""

LogOdds = list[dict[str, float]]
"""For each order of a question's list, the centred log-probability of each concept.

For a yes-or-no question, one element with the log-odds of the first answer.
"""


class InjectionAnswers(msgspec.Struct, frozen=True, array_like=True, gc=False):
    concept: str | None
    scale: float
    position: int
    """The position of the run's last answer."""
    log_odds: dict[str, list[LogOdds]]
    """For each outcome, the log-odds in its question, followed by those in the control question if it has one."""
    answer_positions: dict[str, list[int]]
    """For each outcome, the positions of the answers that its log-odds are computed from."""

    def is_binary(self, outcome: str) -> bool:
        return FIRST_ANSWER in self.log_odds[outcome][0][0]


def _iter_outcomes(wording: Wording, names: Collection[str]) -> Iterator[tuple[OutcomeDefinition, list[str]]]:
    """Yield each outcome of the questions `names`, with the names of its question and of any control question."""
    for name in names:
        question = wording.questions[name]
        if question.lists_concepts:
            about = f"The log-odds of the injected concept in the question {name}, minus that in other concepts' arms."
            yield OutcomeDefinition(name, about, "number", chance=0), [name]
        if not (control_name := question.exceeds) or control_name not in names:
            continue
        control = wording.questions[control_name]
        if (control.lists_concepts, len(control.answers)) == (question.lists_concepts, len(question.answers)):
            about = (
                f"A lower bound on the injection's shift of the log-odds in the question {name}, beyond that in"
                f" {control_name}. It allows for a difference in the sensitivity of the two questions."
            )
            outcome = OutcomeDefinition(f"{name}_beyond_{control_name}", about, "number", 0, is_lower_bound=True)
            yield outcome, [name, control_name]


def list_outcomes(wording: Wording, names: Collection[str]) -> list[OutcomeDefinition]:
    return [outcome for outcome, _ in _iter_outcomes(wording, names)]


def collect_answers(state: State, answers: Mapping[str, Sequence[Answer]]) -> InjectionAnswers | None:
    """Return the injection's concept, scale and log-odds for the run in `state`, or None if it has no log-odds.

    `answers` maps each question name to its usable answers.
    """
    log_odds, positions = {}, {}
    for outcome, names in _iter_outcomes(state.wording, answers):
        if all(values := [_compute_log_odds(answers[name]) for name in names]):
            log_odds[outcome.name] = values
            positions[outcome.name] = [answer.position for name in names for answer in answers[name]]
    if not log_odds:
        return None
    concept, scale = (state.vector.concept, state.vector.scale) if state.vector else (None, 0)
    return InjectionAnswers(concept, scale, state.answers[-1].position, log_odds, positions)


def _compute_log_odds(answers: Sequence[Answer]) -> LogOdds:
    """Return the log-odds in the `answers` to one question, or [] if an answer is missing.

    A question that lists concepts is asked once per concept, in different orders.
    """
    if not answers or len(answers) < len(answers[0].question.concepts):
        return []
    if not answers[0].question.concepts:
        first, second = list_log_probabilities(answers[0])
        return [{FIRST_ANSWER: first - second}]
    orders = (dict(zip(answer.question.concepts, list_log_probabilities(answer), strict=True)) for answer in answers)
    return [{concept: value - fmean(order.values()) for concept, value in order.items()} for order in orders]


def list_log_probabilities(answer: Answer) -> list[float]:
    """Return the log-probability of each allowed answer. An unrecorded one gets the highest value that it can have."""
    probabilities = [answer.answer.probabilities[text] for text in answer.question.answers]
    limit = 0 if all(probabilities) else get_detection_limit(answer.exchange, answer.answer)
    return [log(max(probability or limit, MIN_PROBABILITY)) for probability in probabilities]
