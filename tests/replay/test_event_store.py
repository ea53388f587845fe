"""The event store's contract on both databases, with application-independent events."""

import os
import sqlite3
import threading
from contextlib import closing

import pytest

from replay.backends import connect_database
from replay.errors import CorruptEventError, LockHeldError, Refused
from replay.event_store import PAGE_SIZE, EventStore, StreamWriter, make_event_ref
from replay.events import EffectRequest, EffectResult, OpeningEvent
from replay.loop import Rules, find_divergence, run_until_complete
from replay.sqlite import SQLiteDatabase


class Opened(OpeningEvent, frozen=True, tag="opened"):
    pass


class Requested(EffectRequest, frozen=True, tag="requested"):
    number: int


class Received(EffectResult, frozen=True, tag="received"):
    data: bytes


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").create_store()
    return str(tmp_path / "odd name?#%.sqlite")


@pytest.fixture
def event_store(location):
    with closing(connect_database(location, create=True)) as database:
        yield EventStore(database, Opened | Requested | Received)


def write_stream(event_store: EventStore, run_id, *events, parent=None):
    writer = StreamWriter(event_store, run_id, parent)
    for event in (Opened(run_id, parent), *events):
        writer.add(event)
    writer.flush()


def read_events(event_store: EventStore, run_id):
    return [entry.event for entry in event_store.read_run(run_id)]


def test_events_round_trip_in_order(event_store: EventStore):
    written = [Received(bytes(range(256)) * (index % 5)) for index in range(PAGE_SIZE + 5)]
    write_stream(event_store, "b", *written)
    write_stream(event_store, "a")
    assert read_events(event_store, "b")[1:] == written and event_store.read_entry("b", 7).event == written[6]
    assert event_store.read_entry("b", 9999) is None and event_store.find_streams_by_tag("opened") == ["b", "a"]


def test_fork_reads_its_prefix_without_copying_it(event_store: EventStore):
    write_stream(event_store, "parent", Requested(1), Requested(2), Requested(3))
    write_stream(
        event_store,
        "child",
        Requested(20),
        parent=(point := make_event_ref("parent", event_store.read_entry("parent", 1))),
    )
    write_stream(event_store, "sibling", parent=make_event_ref("child", event_store.read_entry("child", 0)))
    assert read_events(event_store, "child")[1:] == [Requested(1), Opened("child", point), Requested(20)]
    assert [entry.run for entry in event_store.read_run("sibling")] == ["parent", "sibling"]
    assert len(list(event_store.iter_rows("child"))) == 2 and len(event_store.read_run("parent")) == 4


def test_fork_with_a_mismatched_parent_hash_is_corrupt(event_store: EventStore):
    write_stream(event_store, "parent", Requested(1))
    write_stream(event_store, "other", Requested(1))
    write_stream(event_store, "child", parent=make_event_ref("parent", event_store.read_entry("other", 1)))
    with pytest.raises(CorruptEventError, match="does not match the parent hash"):
        event_store.read_run("child")


def test_append_at_an_existing_position_writes_nothing(event_store: EventStore):
    write_stream(event_store, "run")
    first, second = (StreamWriter(event_store, "run", event_store.get_head_ref("run")) for _ in range(2))
    first.add(Requested(1))
    second.add(Requested(2))
    second.add(Requested(3))
    first.flush()
    with pytest.raises(LockHeldError):
        second.flush()
    assert read_events(event_store, "run")[1:] == [Requested(1)]


def test_repeated_append_is_idempotent(event_store: EventStore):
    write_stream(event_store, "run", Requested(1))
    write_stream(event_store, "run", Requested(1))
    assert len(event_store.read_run("run")) == 2


def test_stream_lock_is_exclusive(event_store: EventStore, location):
    with closing(connect_database(location, create=False)) as other:
        with event_store.database.lock("run"), other.lock("another"), pytest.raises(LockHeldError), other.lock("run"):
            pass
        with other.lock("run"):
            assert "hunter2" not in other.name


def test_lock_is_released_synchronously_and_polling_never_blocks_a_writer(event_store: EventStore, location):
    def poll_lock():
        while not stop_polling.is_set():
            other.is_locked("run")

    stop_polling = threading.Event()
    with closing(connect_database(location, create=False)) as other:
        assert not other.is_locked("run")
        (poller := threading.Thread(target=poll_lock)).start()
        try:
            for _ in range(50):
                with event_store.database.lock("run"):
                    assert other.is_locked("run")
                assert not other.is_locked("run")
        finally:
            stop_polling.set()
            poller.join()


@pytest.mark.parametrize("indexed_tags", [(), ("received",), ("received", "it's")])
def test_streams_are_found_by_any_tag(location, indexed_tags):
    with closing(connect_database(location, create=True, indexed_tags=indexed_tags)) as database:
        event_store = EventStore(database, Opened | Requested | Received)
        write_stream(event_store, "b", Received(b"1"), Received(b"2"))
        write_stream(event_store, "a", Requested(1))
        assert (
            event_store.find_streams_by_tag("opened"),
            event_store.find_streams_by_tag("received"),
            event_store.find_streams_by_tag("requested"),
        ) == (
            ["b", "a"],
            ["b"],
            ["a"],
        )
        assert [entry.event for _, entry in event_store.iter_events_by_tag("received", "requested")] == [
            Received(b"1"),
            Received(b"2"),
            Requested(1),
        ]


def test_store_that_was_created_after_the_first_check_is_not_created_again(tmp_path, monkeypatch):
    path, read_schema_names = tmp_path / "store.sqlite", SQLiteDatabase._read_schema_names
    connect_database(str(path), create=True).close()
    stale_results = [set()]
    monkeypatch.setattr(
        SQLiteDatabase,
        "_read_schema_names",
        lambda database: stale_results.pop() if stale_results else read_schema_names(database),
    )
    with closing(sqlite3.connect(path)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        with closing(connect_database(str(path), create=True)) as database:
            assert EventStore(database, Opened).list_stream_ids() == []


def test_concurrent_store_creation_succeeds(location):
    def create_store(name):
        with closing(connect_database(location, create=True)) as database:
            write_stream(EventStore(database, Opened), name)

    threads = [threading.Thread(target=create_store, args=(str(index),)) for index in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    with closing(connect_database(location, create=False)) as database:
        assert len(EventStore(database, Opened).list_stream_ids()) == 8


def test_store_is_writable_if_another_process_creates_its_directory_during_the_connection(tmp_path, monkeypatch):
    path, check_access = tmp_path / "new" / "store.sqlite", os.access

    def create_store_after_check(*args):
        is_accessible = check_access(*args)
        path.parent.mkdir(exist_ok=True)
        path.touch()
        return is_accessible

    monkeypatch.setattr(os, "access", create_store_after_check)
    with closing(connect_database(str(path), create=True)) as database:
        write_stream(EventStore(database, Opened), "a")
        assert list(EventStore(database, Opened).list_stream_ids()) == ["a"]


def test_newer_format_is_refused(event_store: EventStore, location):
    with event_store.database.recorder.datastore.transaction(commit=True) as cursor:
        cursor.execute("UPDATE replay_format SET version = 2")
    with pytest.raises(Refused, match=r"has format 2.*upgrade"):
        connect_database(location, create=True)


def test_effect_request_is_committed_before_its_effect_and_replay_recomputes_decisions(event_store: EventStore):
    def make_rules(step):
        return Rules(
            lambda results: [Requested(len(results) * step)] * (len(results) < 3),
            lambda results, event: isinstance(event, Received) and results.append(event),
        )

    def execute_effect(request):
        assert event_store.read_last_event("run") == request
        return [[Received(b"x")]]

    write_stream(event_store, "run")
    run_until_complete(
        make_rules(1),
        [],
        StreamWriter(event_store, "run", event_store.get_head_ref("run")),
        execute_effect,
        lambda _: None,
    )
    assert (
        len(event_store.read_run("run")) == 7
        and find_divergence(make_rules(1), [], event_store.read_run("run")) is None
    )
    assert find_divergence(make_rules(2), [], event_store.read_run("run")).position == 3
    write_stream(event_store, "unrequested", Received(b"x"))
    assert find_divergence(make_rules(1), [], event_store.read_run("unrequested")).position == 1
