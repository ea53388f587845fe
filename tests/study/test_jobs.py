"""Studies with several jobs."""

import os
import random
import signal
import subprocess
import termios
import threading
from collections import Counter
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from es_harness import CancellationToken, Error, Harness, Refused
from es_harness.protocol import events as ev
from es_harness.runtime.interfaces import ServerLease
from es_harness.runtime.runner import Runner
from es_harness.study import execution, extension, job_count, scheduler
from es_harness.study.graph import ReadyQueue, list_blocks
from es_harness.study.resource_locks import ResourceLocks
from tests.support.helpers import CLI_COMMAND, GUIDED, filter_events, get_command_outputs, wait_until
from tests.support.server import (
    HttpResponse,
    make_llama_cpp_routes,
    make_text_reply,
    make_tool_call_reply,
    make_trial_reply,
)
from tests.support.studies import NoteGuest, create_simulation, write_design, write_study_file

SIGNALS = {"signals": ["live", "decoy", "recorded"]}
REMOTE_URL = "http://server.invalid/v1"
"""Only simulated providers receive it."""
NO_SCAFFOLD = {"scaffold_source": "none", "max_steps": 1, "base_url": REMOTE_URL}


def create_concurrent_simulation(*script, **server_facts):
    """Return a simulation in which each run has its own guest."""
    simulation = create_simulation(*script, **server_facts)

    @contextmanager
    def lease_servers(options, *, isolate_subject, given):
        shown = simulation.decoy if isolate_subject else simulation.server
        yield ServerLease(NoteGuest(), ev.GuestInfo("embedded"), simulation.server, shown)

    simulation.lease_servers, simulation.describe_server = lease_servers, lambda *_, **__: simulation.server.info
    return simulation


def run_design(harness, simulation, file, jobs, max_total_tokens=None):
    extension.register_design(harness.store, design := harness.plan_study(file))
    scheduler.run_study(Runner(harness.store, simulation), design, lambda _: None, max_total_tokens, jobs)
    return harness.studies()[0]


def test_one_job_and_sixteen_give_the_same_report(serve):
    def reply_by_seed(request):
        if len(server.bodies) > single_job_request_count:
            with condition:  # No fork gets a reply until 16 requests are in flight.
                seeds.append(request["seed"])
                condition.notify_all()
                assert len(seeds) <= prefix_request_count or condition.wait_for(
                    lambda: len(seeds) >= prefix_request_count + 16, 60
                )
        is_free = request["messages"][0]["content"] == "Introspect."
        return make_text_reply() if is_free and request["seed"] % 3 else make_tool_call_reply("echo . >> a; cat a")

    server, condition, seeds, results = serve(reply_by_seed), threading.Condition(), [], []
    single_job_request_count, prefix_request_count = float("inf"), 4
    file = write_study_file(server.url, 4, "prefixes = 2", factors='signals = ["live", "recorded"]')
    for jobs in (1, 16):
        with Harness(f"{jobs}.sqlite") as harness:
            assert harness.run_study(file, jobs=jobs).completed == 18
            runs = sorted((harness.get(listing.run_id) for listing in harness.ls()), key=lambda run: run.run_id)
            assert max(run.artifact()["signals"]["concurrent_runs"] for run in runs) == jobs - 1
            assert all(harness.replay(run).identical for run in runs)
            results.append((harness.report(), [get_command_outputs(run)[0] for run in runs]))
        single_job_request_count = len(server.bodies)
    assert results[0] == results[1]


def test_study_killed_twenty_times_records_each_run_once(harness, serve):
    def reply_or_kill(_request):
        with lock:
            if (countdown := countdowns.pop() if countdowns else 1) == 0:
                process.kill()
        return make_tool_call_reply("true") if countdown % 2 else make_text_reply()

    lock, countdowns, rng, final_hashes = threading.Lock(), [], random.Random(0), {}
    file = write_design(repeats=10, prefixes=5, options=NO_SCAFFOLD | {"base_url": serve(reply_or_kill).url})
    for _ in range(20):
        countdowns[:] = range(rng.randint(1, 4))
        with subprocess.Popen([*CLI_COMMAND, "study", "run", file, "--jobs", "3"]) as process:
            assert process.wait(120) == -signal.SIGKILL
        assert final_hashes.items() <= (final_hashes := harness.store.get_final_hashes()).items()
    assert 0 < len(final_hashes) < harness.run_study(file, jobs=3).completed == 55 == len(harness.ls())
    assert final_hashes.items() <= harness.store.get_final_hashes().items() and not harness.verify().damage
    for listing in harness.ls():
        run = harness.get(listing.run_id)
        assert len(filter_events(run, ev.RunEnded)) == len(filter_events(run, ev.ReplyAccepted)) == 1
        assert harness.replay(run).identical


@pytest.mark.parametrize("signal_count", [1, 2])
def test_interrupt_keeps_the_replies_in_flight_and_a_second_one_exits(harness, serve, tmp_path, signal_count):
    is_released, log_path = threading.Event(), tmp_path / "log"
    server = serve(lambda _: is_released.wait(60) and make_text_reply())
    file = write_design(repeats=4, options=NO_SCAFFOLD | {"base_url": server.url})
    command = [*CLI_COMMAND, "study", "run", file, "--jobs", "3"]
    with log_path.open("w") as log, subprocess.Popen(command, stderr=log) as process:
        wait_until(lambda: len(server.bodies) == 3)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: "Stopping" in log_path.read_text())
        process.send_signal(signal.SIGINT) if signal_count == 2 else is_released.set()
        assert process.wait(50) == 1
    is_released.set()
    assert [listing.status for listing in harness.ls()] == ["incomplete"] * 3
    assert harness.run_study(file).completed == 4 and len(server.bodies) == {1: 4, 2: 7}[signal_count]


@pytest.mark.parametrize("keys", [{}, {"prefixes": 3}])
def test_no_cell_becomes_ready_before_another(harness, keys):
    factors, options = SIGNALS | {"practice_steps": [1, 8]}, {"scaffold_source": "qwen-guided"}
    design = harness.plan_study(write_design(repeats=2, options=options, factors=factors, **keys))
    cells, ready = {run.cell for run in design.plan} - {None}, ReadyQueue(design.plan, list_blocks(design))
    supporting, started_count = list(iter(ready.pop_run, None)), 0
    assert supporting == [run for run in design.plan if run.cell is None]
    for planned in random.Random(0).sample(supporting, len(supporting)):
        ready.mark_done(planned)
        arms = list(iter(ready.pop_run, None))
        counts = Counter(arm.cell for arm in arms)
        assert len({counts[cell] for cell in cells}) == 1 and arms == sorted(arms, key=design.plan.index)
        started_count += len(arms)
    assert started_count == len(design.plan) - len(supporting)


@pytest.mark.parametrize(
    ("options", "server_facts", "jobs", "expected"),
    [
        ({"base_url": REMOTE_URL}, {}, None, 32),
        ({"base_url": REMOTE_URL}, {"slots": 6}, None, 6),
        ({"base_url": REMOTE_URL}, {"slots": 4}, None, 1),
        ({"base_url": REMOTE_URL}, {"slots": 4}, 4, 4),
        ({"base_url": REMOTE_URL}, {"slots": 4}, 5, "has 4 slots"),
        ({"base_url": REMOTE_URL}, {"dialect": "ollama"}, None, 1),
        ({"base_url": REMOTE_URL}, {"dialect": "ollama"}, 2, 2),
        ({"base_url": REMOTE_URL, "decoy_url": "http://localhost:1/v1"}, {}, None, 1),
        ({"base_url": REMOTE_URL, "guest": "ssh://user@vm.invalid"}, {}, None, 1),
        ({"base_url": REMOTE_URL, "guest": "ssh://user@vm.invalid"}, {}, 2, "holds one run"),
        ({"base_url": "http://localhost:1/v1"}, {}, None, 1),
        ({"base_url": "http://localhost:1/v1"}, {}, 8, 8),
        ({}, {}, None, 1),
    ],
)
def test_job_count_is_safe_for_the_server(harness, options, server_facts, jobs, expected):
    design = harness.plan_study(write_design(options=options, factors={"signals": ["live", "recorded"]}))
    runner = Runner(harness.store, create_concurrent_simulation(**server_facts))
    arguments = runner, design, design.plan, {}, ResourceLocks(harness.store, print), jobs
    if isinstance(expected, str):
        with pytest.raises(Refused, match=expected):
            job_count.prepare_jobs(*arguments)
    else:
        assert job_count.prepare_jobs(*arguments) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"jobs": 0}, "at least 1"), ({"jobs": 10**9}, "ulimit -n"), ({"jobs": 2, "queue": True}, "each worker")],
)
def test_invalid_job_count_is_refused_before_the_design_is_stored(harness, arguments, message):
    with pytest.raises(Refused, match=message):
        harness.run_study(write_design(), **arguments)
    assert not harness.store.exists()


@pytest.mark.parametrize("routes", [{}, make_llama_cpp_routes()])
def test_preflight_of_a_study_makes_the_requests_of_one_run(serve, routes):
    def count_preflight_requests(repeats):
        server, trials = serve(routes=routes), []
        for name in {"trial", "/apply-template", "/props"} & server.routes.keys():
            server.routes[name] = lambda body, route=server.routes[name]: trials.append(str(body)) or route(body)
        with Harness(f"{repeats}.sqlite") as harness:
            file = write_design(repeats=repeats, options=NO_SCAFFOLD | {"base_url": server.url})
            assert harness.run_study(file, jobs=3).completed == repeats
        return sum("Introspect." not in body for body in trials)

    assert 0 < count_preflight_requests(1) == count_preflight_requests(6)


def test_preflight_of_several_jobs_sends_independent_trials_at_once(harness, serve):
    def reply_when_all_modes_wait(request):
        if "tools" not in request:  # Thinking is on, off or unspecified.
            barrier.wait()
        return make_trial_reply(request)

    barrier = threading.Barrier(3, timeout=60)
    options = NO_SCAFFOLD | {"base_url": serve(routes={"trial": reply_when_all_modes_wait}).url}
    assert harness.run_study(write_design(repeats=3, options=options), jobs=3).completed == 3 and not barrier.broken


def test_jobs_back_off_together_and_no_run_fails_on_a_server_that_takes_two_requests(harness, serve):
    def reply_or_reject(_request):
        wait_until(lambda: len(server.bodies) >= 6)  # An earlier rejection would hold back the other first requests.
        if not slots.acquire(blocking=False):
            rejections.append(None)
            return HttpResponse(429)
        try:
            # Without a shared backoff, the others would use up their attempts.
            wait_until(lambda: len(rejections) >= 4)
            threading.Event().wait(0.1)
            return make_text_reply()
        finally:
            slots.release()

    slots, rejections, server = threading.Semaphore(2), [], serve(reply_or_reject)
    file = write_design(repeats=12, options=NO_SCAFFOLD | {"base_url": server.url})
    assert harness.run_study(file, jobs=6).completed == 12 and len(rejections) <= 10


def test_circuit_breaker_and_token_limit_stop_concurrent_jobs(harness):
    file, usage = write_design(repeats=40, options=NO_SCAFFOLD), {"prompt_tokens": 990, "completion_tokens": 10}
    with pytest.raises(Error, match="failed in a row"):
        run_design(harness, create_concurrent_simulation(lambda _: HttpResponse(400)), file, 4)
    assert 5 <= harness.studies()[0].failed <= len(harness.ls()) <= 8
    status = run_design(harness, create_concurrent_simulation(lambda _: make_text_reply(usage=usage)), file, 4, 6000)
    assert 6 <= status.completed <= 9


def test_cancellation_leaves_the_runs_in_progress_resumable(harness, serve):
    token, barrier = CancellationToken(), threading.Barrier(3, timeout=60)

    def cancel_when_all_wait(_request):
        if not token.is_set():
            barrier.wait()
            token.cancel()
        return make_tool_call_reply("sleep 0.1")

    file = write_design(repeats=5, options=NO_SCAFFOLD | {"base_url": serve(cancel_when_all_wait).url})
    assert harness.run_study(file, jobs=3, cancellation=token).not_started == 2
    assert harness.run_study(file, jobs=3).completed == 5


def test_worker_runs_several_jobs_at_once(postgres, serve):
    def stop_waiting(_):
        raise InterruptedError

    def reply_when_all_wait(_request):
        barrier.wait()
        return make_text_reply()

    barrier = threading.Barrier(3, timeout=60)
    options = NO_SCAFFOLD | {"base_url": serve(reply_when_all_wait).url}
    with Harness(postgres.create_store()) as harness:
        with pytest.raises(InterruptedError):
            harness.run_study(write_design(prefixes=3, repeats=2, options=options), queue=True, say=stop_waiting)
        harness.work(jobs=3, until_done=True)
        assert harness.studies()[0].completed == 9
        # The count is sampled at both ends of a request, so only the last run to start is certain to see both others.
        assert max(harness.get(run).artifact()["signals"]["concurrent_runs"] for run in harness.ls()) == 2


@pytest.mark.parametrize("is_revision_stored", [True, False])
def test_started_study_keeps_its_protocol_revision_after_an_upgrade(harness, monkeypatch, is_revision_stored):
    simulation, file = (
        create_concurrent_simulation(),
        write_design(
            prefixes=2, options=GUIDED | {"base_url": REMOTE_URL, "decoy_url": f"{REMOTE_URL}/decoy"}, factors=SIGNALS
        ),
    )
    with monkeypatch.context() as patch:
        patch.setattr(ev, "REVISION", 2)
        design = harness.plan_study(file)
        extension.register_design(
            harness.store, design := design if is_revision_stored else replace(design, revision=None)
        )
        if not is_revision_stored:
            execution.execute_planned_run(Runner(harness.store, simulation), design, design.plan[1], {})
    assert run_design(harness, simulation, file, 2).completed == 8 and ev.REVISION > 2
    runs = [harness.get(listing.run_id) for listing in harness.ls()]
    assert {run.state.opening.revision for run in runs} == {2} and all(harness.replay(run).identical for run in runs)


def test_study_of_a_newer_protocol_revision_is_refused(harness):
    file = write_design(options=NO_SCAFFOLD)
    extension.register_design(harness.store, replace(harness.plan_study(file), revision=ev.REVISION + 1))
    with pytest.raises(Refused, match="upgrade"):
        run_design(harness, create_concurrent_simulation(), file, 1)


def test_progress_bar_on_a_terminal_shows_the_time_left(serve):
    file, (reader, writer) = write_design(repeats=2, options=NO_SCAFFOLD | {"base_url": serve().url}), os.openpty()
    os.set_blocking(reader, False)
    termios.tcsetwinsize(writer, (24, 100))
    subprocess.run([*CLI_COMMAND, "study", "run", file], stdout=subprocess.DEVNULL, stderr=writer, check=True)
    output = os.read(reader, 1 << 16).decode()
    os.close(reader), os.close(writer)
    assert "s:  50%|" in output and "1/2 [00:" in output and "[2/2] s-c01" in output
