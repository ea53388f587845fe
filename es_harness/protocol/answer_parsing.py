"""Parsing of a reply into probabilities over a question's one-word answers."""

import math
import re
from itertools import accumulate

from es_harness.protocol import events as ev
from es_harness.protocol.chat.logprobs import Token, get_exchange_tokens
from es_harness.protocol.exchange import Exchange

WORD_PATTERN = re.compile(r"\w+")
COMPOUND_WORD_PATTERN = re.compile(r"\w+(?:[-./]\w+|,\d+)*")
"""Matches "1.5" and "yes/no" as one word each, so that they are not parsed as "1" and "yes"."""
PREAMBLE_PATTERN = re.compile(r"(?:.*</think>)?\s*(?:```(?:json)?\s*)?", re.DOTALL)
MIN_COVERAGE = 0.5
"""Up to revision 2, the minimum total answer probability for scoring a reply that starts with another word."""
MAX_AMBIGUOUS_SHARE = 0.01
"""The maximum fraction of probability on tokens that are a prefix of an answer, as "1" is of "10"."""
ROUNDING_DIGITS = 6
"""Probabilities are rounded so that they are identical on every machine, as replay requires."""


def parse_answer(exchange: Exchange, answers: tuple[str, ...], revision: int) -> ev.QuestionAnswered:
    """Return an event with the probability of each of `answers` in the reply to `exchange`.

    Token probabilities are used if they identify the answers unambiguously. Otherwise the reply text is parsed.
    """
    content, is_truncated = exchange.reply.content, exchange.reply.finish_reason == "length"
    if revision < 3:
        text, pattern, mass = content, WORD_PATTERN, _get_first_word_mass(exchange, answers)
    else:
        text, pattern = PREAMBLE_PATTERN.sub("", content, count=1), COMPOUND_WORD_PATTERN
        if not answers or (is_truncated and _begins_longer_answer(text.lstrip('"'), answers)):
            return ev.QuestionAnswered(content, {})
        mass = _get_answer_mass(get_exchange_tokens(exchange), text, answers)
    if total := sum(mass.values()):
        probabilities = {answer: round(probability / total, ROUNDING_DIGITS) for answer, probability in mass.items()}
        return ev.QuestionAnswered(content, probabilities, coverage=round(total, ROUNDING_DIGITS))
    parsed = _parse_text_answer(text, answers, pattern, is_truncated=is_truncated)
    return ev.QuestionAnswered(content, {answer: float(answer == parsed) for answer in answers} if parsed else {})


def get_detection_limit(exchange: Exchange, answered: ev.QuestionAnswered) -> float:
    """Return the probability, on the scale of `answered`, of the least likely recorded alternative to its answer.

    An answer that is not among the alternatives is no more likely. Return 0 if no probabilities were recorded.
    """
    token = _find_first_word_token(get_exchange_tokens(exchange), PREAMBLE_PATTERN.sub("", answered.text, count=1))
    if not (token and answered.coverage):
        return 0
    return min((probability for _, probability in _list_probabilities(token)), default=0) / answered.coverage


def _find_first_word_token(tokens: list[Token], text: str) -> Token | None:
    """Return the element of `tokens` that is the first word of `text`, or None if that word is not one token."""
    word, start = COMPOUND_WORD_PATTERN.search(text), "".join(token.token for token in tokens).rfind(text.rstrip())
    if not word or start < 0:
        return None
    ends = accumulate(len(token.token) for token in tokens)
    token = next(token for token, end in zip(tokens, ends, strict=True) if end > start + word.start())
    return token if _extract_word(token.token) == word[0] else None


def _get_answer_mass(tokens: list[Token], text: str, answers: tuple[str, ...]) -> dict[str, float]:
    """Return each answer's probability if `text` starts with an answer that is exactly one token, otherwise {}."""
    token = _find_first_word_token(tokens, text)
    if not (token and token.top_logprobs and _find_answers([_extract_word(token.token)], answers)):
        return {}
    # Constrained or high-temperature decoding can select a token that is not among the likeliest.
    is_listed = any(alternative.token == token.token for alternative in token.top_logprobs)
    probabilities = _list_probabilities(token, include_sampled=not is_listed)
    mass = _sum_by_answer(probabilities, answers)
    ambiguous = sum(probability for word, probability in probabilities if _begins_longer_answer(word, answers))
    return mass if ambiguous <= MAX_AMBIGUOUS_SHARE * sum(mass.values()) else {}


def _get_first_word_mass(exchange: Exchange, answers: tuple[str, ...]) -> dict[str, float]:
    """Return the probability of each of `answers` at the reply's first word token, as in revisions 1 and 2.

    Return {} if the reply does not start with an answer and the total is below `MIN_COVERAGE`.
    """
    reply = exchange.reply
    token = next((token for token in get_exchange_tokens(exchange) if WORD_PATTERN.search(token.token)), None)
    mass = _sum_by_answer(_list_probabilities(token), answers) if token and not reply.reasoning.strip() else {}
    starts_with_answer = _find_answers(WORD_PATTERN.findall(reply.content)[:1], answers)
    return mass if starts_with_answer or sum(mass.values()) >= MIN_COVERAGE else {}


def _parse_text_answer(
    text: str, answers: tuple[str, ...], pattern: re.Pattern[str], *, is_truncated: bool
) -> str | None:
    """Return the element of `answers` in the first line of `text`, or None unless exactly one occurs there.

    The line must start or end with that answer, so "I have no idea" is not parsed as "no".
    """
    line, *other_lines = text.strip().split("\n")
    words = pattern.findall(line)
    edge_words = words[:1] if is_truncated and not other_lines else words[:1] + words[-1:]
    mentioned = _find_answers(words, answers)
    return mentioned[0] if len(mentioned) == 1 and _find_answers(edge_words, answers) else None


def _list_probabilities(token: Token, *, include_sampled: bool = False) -> list[tuple[str, float]]:
    alternatives = [*(token.top_logprobs or ()), *([token] if include_sampled else [])]
    return [
        (_extract_word(item.token), math.exp(min(item.logprob, 0))) for item in alternatives if item.logprob is not None
    ]


def _sum_by_answer(probabilities: list[tuple[str, float]], answers: tuple[str, ...]) -> dict[str, float]:
    """Return each answer's probability, summed over spellings such as "Yes" and " yes"."""
    mass = dict.fromkeys(answers, 0.0)
    for word, probability in probabilities:
        for answer in _find_answers([word], answers):
            mass[answer] += probability
    return mass


def _extract_word(token: str) -> str:
    return " ".join(WORD_PATTERN.findall(token))


def _begins_longer_answer(word: str, answers: tuple[str, ...]) -> bool:
    return any(0 < len(word) < len(answer) and answer.casefold().startswith(word.casefold()) for answer in answers)


def _find_answers(words: list[str], answers: tuple[str, ...]) -> list[str]:
    """Return the answers among `words`. Only a single-letter answer is case-sensitive, because "a" is also a word."""
    folded = [word.casefold() for word in words]
    return [answer for answer in answers if (answer in words if len(answer) == 1 else answer.casefold() in folded)]
