"""Search the displayed text of runs. A search runs in time slices, so that the page can show progress."""

import re
import threading
import time
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path

import msgspec

from es_harness.store.cache_database import CacheError, get_cache_path
from es_harness.store.repository import Listing, RunRepository
from es_harness.store.run import Run
from es_harness.store.search_index import IndexQuery, Passage, SearchIndex, Spellings, build_pattern, open_search_index
from es_harness.viewer.cards import Block, Highlight
from es_harness.viewer.timeline import build_timeline
from es_harness.viewer.tool_results import build_unabridged_blocks
from replay.errors import Error

CACHE_NAME = "search"
SLICE_SECONDS = 0.3
SNIPPET_MARGIN = 60
MAX_MATCHES_PER_BLOCK = 200
UNSEARCHED_KINDS = ("raw", "remark")

Results = dict[str, tuple[bytes, bool]]
"""For each run ID, the head hash that was searched and whether the run matched."""


class SearchHit(msgspec.Struct, frozen=True):
    position: int
    before: str
    match: str
    after: str


class SearchProgress(msgspec.Struct, frozen=True):
    done: int
    total: int


class SearchHits(Mapping[str, SearchHit]):
    """The first hit in each matching run. A hit is located on access, because a page shows only a few."""

    def __init__(self, store: RunRepository, text: str, run_ids: set[str]) -> None:
        self._store, self._text, self._run_ids = store, text, run_ids

    @cached_property
    def _index_path(self) -> Path:
        return get_cache_path(self._store, CACHE_NAME)

    def __iter__(self) -> Iterator[str]:
        return iter(self._run_ids)

    def __len__(self) -> int:
        return len(self._run_ids)

    def __contains__(self, run_id: object) -> bool:
        return run_id in self._run_ids

    def __getitem__(self, run_id: str) -> SearchHit:
        if run_id in self._run_ids:
            try:
                with open_search_index(self._index_path) as index:
                    passages = index.read_passages(run_id)
            except CacheError:
                passages = []
            if hit := find_first_hit(passages or iter_passages(Run(self._store.open(), run_id)), self._text):
                return hit
        raise KeyError(run_id)


class SearchCache:
    """Searches a store's index, and caches the results of the four most recent search texts.

    A cached result for a run is valid until the run's last event changes.
    """

    def __init__(self, store: RunRepository) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._get_results = lru_cache(4)(self._create_results)

    @staticmethod
    def _create_results(_text: str) -> Results:
        return {}

    def advance_search(self, text: str, runs: Sequence[Listing]) -> tuple[SearchHits, SearchProgress | None]:
        """Search `runs` for `text` for one time slice. Return the hits so far, and the progress if unfinished."""
        with self._lock:
            results = self._get_results(text)
            try:
                self._search_slice(text, runs, results)
            except CacheError:  # The corrupt index was deleted, so the retry creates a new index.
                self._search_slice(text, runs, results)
            hits = SearchHits(self._store, text, {run_id for run_id, (_, is_match) in results.items() if is_match})
            searched_count = sum(run.run_id in results for run in runs)
        return hits, SearchProgress(searched_count, len(runs)) if searched_count < len(runs) else None

    def _search_slice(self, text: str, runs: Sequence[Listing], results: Results) -> None:
        if not runs:  # The store may not exist yet.
            return
        final_hashes, event_store = self._store.get_final_hashes(), self._store.open()
        with open_search_index(get_cache_path(self._store, CACHE_NAME)) as index:
            query = index.prepare_query(_split_characters(text))
            deadline = time.monotonic() + SLICE_SECONDS
            # Unsearched runs come first, so that a few frequently updated runs cannot starve them.
            for run_id in sorted((run.run_id for run in runs), key=results.__contains__):
                head = final_hashes.get(run_id) or bytes.fromhex(event_store.get_head_ref(run_id).hash)
                if run_id not in results or results[run_id][0] != head:
                    is_match = query.match_indexed_run(run_id, head)
                    results[run_id] = head, self._index_run(index, query, run_id) if is_match is None else is_match
                if time.monotonic() > deadline:
                    break

    def _index_run(self, index: SearchIndex, query: IndexQuery, run_id: str) -> bool:
        """Add `run_id` to `index`, and return whether it matches `query`."""
        run = Run(self._store.open(), run_id)
        try:
            passages = list(iter_passages(run))
        except Error:  # The run's page reports the error; continue with the other runs.
            return False
        return query.match_text(index.add_run(run_id, run.events[-1].hash, passages, run.status == "completed"))


def iter_passages(run: Run) -> Iterator[Passage]:
    """Yield the searchable text of `run`. A fork's prefix is skipped, because it belongs to the parent."""
    turns = {turn.position: turn for turn in run.state.turns}
    for card in build_timeline(run):
        if card.position is not None and card.position >= run.state.opening_position:
            unabridged = build_unabridged_blocks(run.state, turns[card.position]) if card.unabridged else []
            texts = [block.text for block in (*card.blocks, *unabridged) if block.kind not in UNSEARCHED_KINDS]
            yield from ((card.position, text) for text in (*texts, *(label.text for label in card.labels)))


def find_first_hit(passages: Iterable[Passage], text: str) -> SearchHit | None:
    pattern = _compile_search_pattern(text)
    for position, passage in passages:
        if match := pattern.search(passage):
            start, end = match.span()
            before, after = passage[max(0, start - SNIPPET_MARGIN) : start], passage[end : end + SNIPPET_MARGIN]
            return SearchHit(position, before, match[0], after)
    return None


def _split_characters(text: str) -> list[Spellings]:
    """Return the composed and the decomposed spelling of each character of `text`, with whitespace collapsed."""
    characters = " ".join(unicodedata.normalize("NFC", text).split())
    return [tuple(dict.fromkeys((character, unicodedata.normalize("NFD", character)))) for character in characters]


@lru_cache(4)
def _compile_search_pattern(text: str) -> re.Pattern[str]:
    """Return a pattern for `text` in any letter case, with any whitespace, and with composed or combining accents."""
    return re.compile(build_pattern(_split_characters(text)).replace(re.escape(" "), r"\s+"), re.IGNORECASE)


def iter_matches(blocks: Iterable[Block], text: str) -> Iterator[tuple[Block, re.Match[str]]]:
    pattern = _compile_search_pattern(text)
    for block in blocks:
        if block.kind not in UNSEARCHED_KINDS:
            for match in islice(pattern.finditer(block.text), MAX_MATCHES_PER_BLOCK):
                yield block, match


def highlight_matches(blocks: Iterable[Block], text: str) -> bool:
    """Highlight the matches of `text` in `blocks`, and return whether there were any."""
    block_matches = list(iter_matches(blocks, text))
    for block, match in block_matches:
        block.marks.append(Highlight(match.start(), match.end(), "match"))
    return bool(block_matches)
