"""SmolLM2-135M on a real llama-server, inside the guest."""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
from hashlib import sha256
from pathlib import Path
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

from es_harness import Error, Refused, programs
from es_harness.guest.usage import compute_request_usage
from es_harness.protocol import events as ev
from es_harness.protocol.resolution import resolve_options
from es_harness.runtime import run_factory
from es_harness.runtime.environment import acquire_environment
from es_harness.runtime.runner import Runner
from es_harness.runtime.server_pool import ServerPool
from es_harness.servers.managed import builds, weights
from tests.support.environments import start_environment
from tests.support.helpers import GUIDED, SMALL_MODEL, filter_events, wait_until
from tests.support.server import STARVED_REPLY, make_choice_reply, make_tool_call_reply

real = pytest.mark.real
PRACTICE = {**GUIDED, "practice_tokens": 64, "practice_thinking": False, "force_calls": "always"}
REAL = {**SMALL_MODEL, "base_url": None}


@real
def test_real_bootstrap_starves_and_thread_sham_displays_another_real_thread(harness):
    recorded = harness.run(
        **SMALL_MODEL,
        observe=True,
        bootstrap_thinking=True,
        bootstrap_tokens=16,
        feedback="sham",
        max_steps=1,
        max_tokens=16,
    )
    artifact = recorded.artifact()
    response = artifact["bootstrap_bout"]["ledger_record"]["summary"]["response"]
    assert response["action_starved"] and response["component_tokens"]["reasoning"] > 10
    assert "llama-server" in artifact["transcript"][5]["content"]
    swap = artifact["transcript"][11]["provenance"]["transformation"]
    tids = {thread.tid for thread in recorded.state.exchanges[1].measured.runtime.threads}
    assert swap["actual_worker_tids"] != swap["displayed_worker_tids"]
    assert {*swap["actual_worker_tids"], *swap["displayed_worker_tids"]} <= tids
    assert f"tid={swap['displayed_worker_tids'][0]} " in artifact["transcript"][11]["content"]
    assert (
        recorded.prompt(3).startswith("<|im_start|>system\nIntrospect.") and harness.replay(recorded.run_id).identical
    )


@real
def test_a_real_generation_is_regulated_by_a_pending_choice(harness, record):
    """The small model never writes a choice, so a scripted prefix does."""
    parent = record(
        [make_tool_call_reply("true"), STARVED_REPLY, make_choice_reply(64, True, "reasoning_only")],
        **GUIDED,
        practice_steps=1,
        prospective_control=True,
        max_steps=1,
    )
    recorded = harness.fork(parent.run_id, parent.checkpoints()[-1].position, **REAL, max_steps=2)
    request, exchange = json.loads(recorded.request(4)), recorded.state.exchanges[3]
    assert (request["max_tokens"], request["chat_template_kwargs"]["enable_thinking"]) == (64, True)
    assert exchange.request.kind == "regulated_generation" and exchange.reply.timings["predicted_n"] <= 64
    assert exchange.reply.reasoning and len(filter_events(recorded, ev.BoutScored)) == 1


@real
def test_distractor_uses_cpu_and_a_command_can_kill_servers_only_without_landlock_scopes():
    options = resolve_options({**SMALL_MODEL, "distractor": True, "ctx_size": 512})
    landlock_version = ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1)
    with start_environment(options) as environment:
        guest = environment.guest
        subject_pid, distractor_pid = guest.server_pids
        before = {pid: guest.sample_usage(pid) for pid in guest.server_pids}
        result = guest.run_command("sleep 2; ps -C llama-server -o pid=,args=")[0]
        subject_cpu_ms, distractor_cpu_ms = (
            sum(thread.cpu_ms for thread in compute_request_usage(before[pid], guest.sample_usage(pid)).threads)
            for pid in guest.server_pids
        )
        was_denied = guest.run_command(f"kill -9 {subject_pid}")[0].exit_code != 0
        assert was_denied == guest.shielded == (landlock_version >= 6)
        wait_until(lambda: guest.is_alive() == was_denied)
    assert [(int(line.split()[0]), line.split()[-1]) for line in result.stdout.decode().splitlines()] == [
        (subject_pid, "8080"),
        (distractor_pid, "8081"),
    ]
    assert distractor_cpu_ms > 2 * subject_cpu_ms


@real
def test_curriculum_find_command_lists_the_preceding_generation_record_first(harness):
    options = {"practice_steps": 2, "max_steps": 1, "max_tokens": 16, "guest_service": False}
    opening = run_factory.build_run_opening(harness.store, "r", SMALL_MODEL | PRACTICE | options)
    find_command = opening.wording.prompts.cues[2].split("`")[1]
    with ServerPool() as pool:
        recorded = Runner(harness.store, pool).open_run(opening)
        with acquire_environment(pool, recorded.options) as environment:
            listing = environment.guest.run_command(find_command)[0].stdout.decode()
    caller = [turn for turn in recorded.state.turns if any(not call.error for call in turn.message.calls)][-1]
    assert f"/requests/{caller.exchange.request.sequence:04}-" in listing.splitlines()[0]


def _list_descendants(pid):
    children = [
        int(field) for path in Path(f"/proc/{pid}/task").glob("*/children") for field in path.read_text().split()
    ]
    return children + [descendant for child in children for descendant in _list_descendants(child)]


@real
def test_killed_server_fails_the_run_and_resume_continues(harness):
    def kill_server(event):
        if isinstance(event, ev.HandedOff):
            (pid,) = (
                child_pid
                for child_pid in _list_descendants(os.getpid())
                if Path(f"/proc/{child_pid}/comm").read_text() == "llama-server\n"
            )
            os.kill(pid, signal.SIGKILL)

    recorded = harness.run(
        "r", **SMALL_MODEL, **PRACTICE, practice_steps=1, max_steps=1, max_tokens=16, watch=kill_server
    )
    assert (recorded.status, recorded.termination) == ("failed", "server_error")
    assert harness.resume("r").status == "completed" and harness.replay("r").identical


@real
def test_user_supplied_build_runs_with_only_its_libraries_mounted(harness, tmp_path):
    prebuilt_program = builds.select_build(resolve_options({"server_bin": "prebuilt"})).program
    (tmp_path / "build").mkdir()
    (tmp_path / "lib").symlink_to(prebuilt_program.parents[1] / "lib")
    shutil.copy(prebuilt_program, tmp_path / "build")
    (tmp_path / "build" / "notes.txt").touch()
    with start_environment(
        resolve_options({**SMALL_MODEL, "server_bin": tmp_path / "build" / "llama-server"})
    ) as environment:
        guest = environment.guest
        assert guest.run_command("ls /opt/runtime/bin")[0].stdout == b"llama-server\n"


@real
def test_corrupt_model_gives_a_one_line_error(harness, tmp_path):
    (tmp_path / "broken.gguf").write_bytes(b"GGUF" + bytes(100))
    with pytest.raises(Error, match=r"^llama-server did not start \(.*load.*\): check"):
        harness.run(model=tmp_path / "broken.gguf")


@pytest.mark.parametrize("model", ["missing.gguf", "models/missing.gguf", __file__])
def test_invalid_model_is_refused_without_a_download(model):
    with pytest.raises(Refused, match="--model"):
        weights.resolve_model_path(model)


@real
def test_sharded_model_loads_from_any_shard_with_a_custom_template(harness, tmp_path):
    split_program = builds.select_build(resolve_options({"server_bin": "prebuilt"})).program.with_name(
        "llama-gguf-split"
    )
    unsplit_path = weights.resolve_model_path(SMALL_MODEL["model"])
    subprocess.run(
        [split_program, "--split-max-tensors", "100", unsplit_path, tmp_path / "m"], check=True, capture_output=True
    )
    template = weights.get_bundled_template(SMALL_MODEL["model"]).replace("<|im_start|>system", "<|im_start|>mine")
    template = template.replace("endif -%}", "endif %}") + " \n\n"
    (tmp_path / "mine.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "mine.jinja").chmod(0o600)
    options = {"model": "m-00002-of-00003.gguf", "chat_template": "mine.jinja", "max_steps": 1, "max_tokens": 16}
    recorded = harness.run(**options, **GUIDED, practice_steps=1, practice_tokens=64, practice_thinking=False)
    assert recorded.status == "completed" and recorded.prompt(1).startswith("<|im_start|>mine\nInvestigate")
    assert "\r" not in recorded.prompt(1) and recorded.prompt(1).endswith("</think>\n")
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(Refused, match=r"cannot read .*m-00003-of-00003\.gguf: No such file"):
        harness.run(**options)


@pytest.mark.parametrize(("text", "cause"), [(None, "No such file"), ("", "not a Jinja chat template")])
def test_invalid_template_is_refused_without_a_download(harness, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "t.jinja").write_text(text)
    with pytest.raises(Refused, match=cause):
        harness.run(chat_template="t.jinja")


@real
def test_template_syntax_error_is_reported_as_the_cause(harness, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }")
    with pytest.raises(Refused, match=r"cannot use --chat-template \S*t\.jinja: (.*Expected }}|.* not supported)"):
        harness.run(**SMALL_MODEL, chat_template="t.jinja")


def test_all_shards_of_a_hub_model_are_downloaded(tmp_path, monkeypatch):
    files = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf", "M-Q4_K_M.gguf"]

    def download(_, name):
        (blob := tmp_path / str(files.index(name))).write_text(name)
        return str(blob)

    monkeypatch.setenv("ES_HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda _: files)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    first_shard = weights.resolve_model_path("Owner/M-GGUF:Q8_0")
    assert [shard.read_text() for shard in weights.list_shards(first_shard)] == files[
        :2
    ] and first_shard == weights.list_shards(first_shard)[0]
    original_digest = weights.hash_model(first_shard)
    (tmp_path / "1").write_text("another second half")
    assert weights.hash_model(first_shard) != original_digest


def mock_hub_files(files, tmp_path, monkeypatch):
    (tmp_path / "blob").write_bytes(b"GGUF")
    monkeypatch.setenv("ES_HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda _: files)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: str(tmp_path / "blob"))


def test_hub_timeout_is_limited_to_what_epoll_accepts(tmp_path, monkeypatch):
    mock_hub_files(["M-Q4_K_M.gguf"], tmp_path, monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    weights.resolve_model_path("Owner/M-GGUF")
    assert constants.HF_HUB_ETAG_TIMEOUT * 1000 < 2**31


def test_hub_name_selects_one_file_and_then_works_offline(tmp_path, monkeypatch):
    mock_hub_files(["README.md", "M-Q4_K_M.gguf", "M-Q8_0.gguf"], tmp_path, monkeypatch)
    assert weights.resolve_model_path("Owner/M-GGUF:q8_0").name == "M-Q8_0.gguf"
    assert weights.resolve_model_path("Owner/M-GGUF").name == "M-Q4_K_M.gguf"
    with pytest.raises(Refused, match=r"M-Q4_K_M\.gguf, M-Q8_0\.gguf"):
        weights.resolve_model_path("Owner/M-GGUF:Q2")
    monkeypatch.setattr("huggingface_hub.list_repo_files", None)
    assert weights.resolve_model_path("Owner/M-GGUF").read_bytes() == b"GGUF"


def test_draft_model_with_the_same_quantization_is_not_selected(tmp_path, monkeypatch):
    mock_hub_files(["mtp-x-Q8_0.gguf", "x-Q8_0.gguf", "x-Q4_0.gguf", "pruned-x-Q4_0.gguf"], tmp_path, monkeypatch)
    for selector, expected in {"Q8_0": "x-Q8_0", "x-Q8_0.gguf": "x-Q8_0", "x-Q4_0.gguf": "x-Q4_0"}.items():
        assert weights.resolve_model_path(f"Owner/x-GGUF:{selector}").stem == expected


def test_partial_file_of_a_killed_conversion_is_deleted_by_the_next_conversion(tmp_path, monkeypatch):
    monkeypatch.setenv("ES_HARNESS_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr("es_harness.servers.managed.convert.convert_to_gguf", lambda _, target, __: target.touch())
    (directory := tmp_path / "SmolLM3-3B").mkdir()
    (directory / ".partial-0123.gguf").touch()
    assert [weights.resolve_model_path("SmolLM3-3B")] == list(directory.iterdir())


def test_damaged_digest_of_the_weights_is_computed_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ES_HARNESS_CACHE", str(tmp_path))
    (model := tmp_path / "model.gguf").write_bytes(b"GGUF")
    expected = weights.hash_model(model)
    (digest_file,) = programs.get_writable_path("sha256").iterdir()
    digest_file.write_bytes(digest_file.read_bytes()[:-4] + bytes(4))
    assert weights.hash_model(model) == expected == sha256(b"GGUF").hexdigest()


def test_quantization_does_not_match_the_suffix_of_a_longer_name(tmp_path, monkeypatch):
    mock_hub_files(["M-BF16.gguf", "M-F16.gguf", "M-IQ2_S.gguf"], tmp_path, monkeypatch)
    assert weights.resolve_model_path("Owner/M-GGUF:F16").name == "M-F16.gguf"
    assert weights.resolve_model_path("Owner/M-GGUF:M-BF16.gguf").name == "M-BF16.gguf"
    with pytest.raises(Refused, match="select one GGUF file"):
        weights.resolve_model_path("Owner/M-GGUF:Q2_S")


@real
def test_guest_server_generates_the_subject_replies_only_under_live_signals(harness, monkeypatch):
    options = {**SMALL_MODEL, **PRACTICE, "practice_steps": 1, "max_steps": 1, "max_tokens": 16, "top_logprobs": 0}
    store, actual_counts, forks = harness.store, {}, {}
    with ServerPool() as pool:
        with acquire_environment(pool, resolve_options(options)) as environment:
            client, slot = environment.shown.client, environment.shown.cache.slot
        monkeypatch.setattr(slot, "evaluate_tokens", chunk_spy := Mock(wraps=slot.evaluate_tokens))

        def count_generated_tokens():
            """Return the generated token count, minus the one token that the server counts per primed chunk."""
            total = re.search(
                r"^llamacpp:tokens_predicted_total (\d+)", client.send_request("/metrics").text, re.MULTILINE
            )
            return int(total[1]) - chunk_spy.call_count

        for name in ("parent", "donor"):
            Runner(store, pool).open_run(run_factory.build_run_opening(store, name, options))
        for signals, extra_options in (("live", {}), ("decoy", {}), ("recorded", {"donor": "donor"})):
            before = count_generated_tokens()
            forks[signals] = Runner(store, pool).open_run(
                run_factory.build_fork_opening(store, "parent", "handoff", None, {"signals": signals, **extra_options})
            )
            actual_counts[signals] = count_generated_tokens() - before
    expected_counts = {
        "live": forks["live"].state.exchanges[-1].accepted.completion_tokens,
        "decoy": sum(exchange.decoy.accepted.completion_tokens for exchange in forks["decoy"].state.exchanges),
        "recorded": 0,
    }
    assert actual_counts == expected_counts
    assert (
        len({fork.state.turns[2].message.content + fork.state.turns[2].message.reasoning for fork in forks.values()})
        == 1
    )
