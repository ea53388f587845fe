"""Each prefix is evaluated once, results do not depend on earlier requests, and guests cannot read saved states."""

import io
import json
import os
import shlex
from pydoc_data.topics import topics

import pytest

from es_harness.protocol import events as ev
from es_harness.protocol.resolution import resolve_options
from es_harness.servers.managed import kv_cache_store
from es_harness.servers.managed.kv_cache_store import KvCacheStore
from tests.support.environments import start_environment
from tests.support.helpers import SMALL_MODEL, filter_events
from tools.benchmark.phases import sum_server_work
from tools.benchmark.real_model import count_distinct_tokens

real = pytest.mark.real
OPTIONS = resolve_options({**SMALL_MODEL, "ctx_size": 2048})
POST_SCRIPT = (
    "from sys import argv; from urllib.request import urlopen; print(urlopen(argv[1], argv[2].encode()).read())"
)


@pytest.fixture(autouse=True)
def isolate_prompt_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ES_HARNESS_PROMPT_CACHE", str(tmp_path / "saved"))


def make_request_body(*topic_names):
    messages = [{"role": "system", "content": "Introspect."}]
    for name in topic_names:
        messages += [{"role": "assistant", "content": name}, {"role": "user", "content": topics[name][:400]}]
    return json.dumps({"messages": messages, "max_tokens": 4, "temperature": 0, "logprobs": True}).encode()


def send_primed_request(endpoint, body, **prime_options):
    """Return the number of tokens evaluated to prime the cache for `body`, and the reply's exact logprobs."""
    primed = endpoint.prime_cache(body, **prime_options)
    reply = endpoint.client.request_json("/v1/chat/completions", body, 600)
    assert reply["timings"]["cache_n"] == primed.tokens
    return primed.evaluated, reply["choices"][0]["logprobs"]["content"]


def post_from_guest(guest, path, body):
    python = "$(command -v /opt/python/bin/python3 || command -v python3)"
    arguments = shlex.join(["-c", POST_SCRIPT, f"http://localhost:8080{path}", json.dumps(body)])
    return guest.run_command(f"LD_LIBRARY_PATH=/opt/python/lib {python} {arguments}", 120)[0]


@real
def test_reply_is_independent_of_earlier_requests_and_a_prefix_is_evaluated_once():
    body = make_request_body("assert", "break", "class")
    with start_environment(OPTIONS) as environment:
        subject = environment.subject
        cold_count, cold_logprobs = send_primed_request(subject, body)
        assert cold_count > 300
        send_primed_request(subject, make_request_body("assert", "del"))
        send_primed_request(subject, make_request_body("global"))
        assert send_primed_request(subject, body) == (pytest.approx(0, abs=3), cold_logprobs)
        assert post_from_guest(environment.guest, "/completion", {"prompt": "Unrelated", "n_predict": 1}).exit_code == 0
        assert send_primed_request(subject, body)[1] == cold_logprobs
    with start_environment(OPTIONS) as environment:
        subject = environment.subject
        assert send_primed_request(subject, body) == (pytest.approx(0, abs=12), cold_logprobs)
        send_primed_request(subject, make_request_body("global"))
        for state in kv_cache_store.ensure_store_directory().iterdir():
            os.truncate(state, 1000)
        send_primed_request(subject, make_request_body("assert"))
        assert send_primed_request(subject, body)[1] == cold_logprobs


@real
def test_state_is_saved_without_os_memfd_create_as_in_conda_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with start_environment(OPTIONS) as environment:
        send_primed_request(environment.subject, make_request_body("assert", "break"))
    assert list(kv_cache_store.ensure_store_directory().iterdir())


@real
def test_questions_with_a_shared_context_evaluate_it_once_and_save_no_state():
    first, second = make_request_body("assert", "break", "class"), make_request_body("assert", "break", "del")
    with start_environment(OPTIONS) as environment:
        subject = environment.subject
        cold_count, cold_logprobs = send_primed_request(subject, first, skip_save=True)
        assert send_primed_request(subject, second, skip_save=True)[0] < cold_count / 2
        assert send_primed_request(subject, first, skip_save=True)[1] == cold_logprobs
        assert not list(kv_cache_store.ensure_store_directory().iterdir())


@pytest.mark.slow
@real
def test_three_source_study_evaluates_each_prompt_about_once(harness, tmp_path):
    (tmp_path / "study.toml").write_text(
        'name = "s"\nprefixes = 1\nrepeats = 1\n[factors]\nsignals = ["live", "decoy", "recorded"]\n[options]\n'
        f'model = "{SMALL_MODEL["model"]}"\nmax_steps = 1\nmax_tokens = 16\n'
    )
    status = harness.run_study(tmp_path / "study.toml")
    assert status.completed == status.planned
    distinct = count_distinct_tokens(harness, SMALL_MODEL["model"])
    assert distinct <= sum_server_work(harness, "s").evaluated.total() <= 1.2 * distinct
    first, *others = (filter_events(harness.get(summary.run_id), ev.Connected)[-1].subject for summary in harness.ls())
    assert others == [first] * (status.planned - 1)


@real
def test_guest_command_cannot_read_saved_states_or_save_to_a_readable_path():
    with start_environment(OPTIONS) as environment:
        guest, pid = environment.guest, environment.subject.pid
        send_primed_request(environment.subject, make_request_body("assert", "break"))
        environment.subject.cache.end_run()
        assert (
            list(kv_cache_store.ensure_store_directory().iterdir())
            and kv_cache_store.ensure_store_directory().stat().st_mode & 0o077 == 0
        )
        assert b"n_saved" in post_from_guest(guest, "/slots/0?action=save", {"filename": "slot"}).stdout
        assert post_from_guest(guest, "/slots/0?action=save", {"filename": "mine"}).exit_code != 0
        path_patterns = f"/opt/runtime/slots/* /proc/*/fd/* {kv_cache_store.ensure_store_directory()}/*"
        assert guest.run_command(f"find -L {path_patterns} -maxdepth 0 -type f -readable")[0].stdout == b""
        # The /proc entries of a non-dumpable process belong to root, even on kernels without Landlock.
        assert guest.run_command(f"test -d /proc/{pid}/fd && ! test -O /proc/{pid}/fd")[0].exit_code == 0


def test_store_stays_within_its_limit_and_evicts_the_least_recently_used_state(tmp_path):
    store = KvCacheStore(tmp_path, max_bytes=250)
    store.save_state(io.BytesIO(b"a" * 100), ["start", "a"])
    store.save_state(io.BytesIO(b"b" * 100), ["b"])
    os.utime(tmp_path / "a", (1, 1))
    os.utime(tmp_path / "b", (2, 2))
    assert store.copy_state("start", copied := io.BytesIO()) and copied.getvalue() == b"a" * 100
    store.save_state(io.BytesIO(b"c" * 100), ["c"])
    store.save_state(io.BytesIO(b"d" * 251), ["d"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "start"]


def test_damaged_state_is_discarded_under_all_its_keys(tmp_path):
    store = KvCacheStore(tmp_path)
    store.save_state(io.BytesIO(b"a" * 100), ["start", "a"])
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-1] + b"b")
    assert not store.copy_state("start", io.BytesIO()) and not list(tmp_path.iterdir())
