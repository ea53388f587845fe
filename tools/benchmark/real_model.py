"""Benchmarks with a real model: managed server throughput against a plain llama-server, and a study's prompt work."""

import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import msgspec

from es_harness import Harness, programs
from es_harness.protocol import events as ev
from es_harness.protocol.resolution import resolve_options
from es_harness.runtime.environment import acquire_environment
from es_harness.runtime.server_pool import ServerPool
from es_harness.servers.client import ModelClient
from es_harness.servers.managed import compile, hardware, weights
from es_harness.servers.managed.launcher import ServerLauncher
from tools.benchmark import workload
from tools.benchmark.peers import Row
from tools.benchmark.phases import sum_server_work

GENERATED_TOKENS = 64
STUDY = """
name = "sources"
prefixes = 1
repeats = 1

[options]
model = "{model}"
observe = true
max_steps = 2
max_tokens = 64

[factors]
signals = ["live", "decoy", "recorded"]
"""


def build_reference_server() -> Path:
    """Compile the pinned llama.cpp source for this CPU with upstream's release settings, and return the executable."""
    libraries = compile.ensure_toolchain() / "lib"
    search = f"-Wl,-rpath,{libraries},-rpath-link,{libraries}"
    options = ["-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF", f"-DCMAKE_EXE_LINKER_FLAGS={search}"]
    with programs.lock_cache_entry(f"reference-{compile.get_program_path().parent.name}") as build_directory:
        source = compile.fetch_source(build_directory)
        return compile.build_server(
            build_directory, source, source, [*options, f"-DCMAKE_SHARED_LINKER_FLAGS={search}"]
        )


@contextmanager
def run_plain_server(program: Path, model: str, temp_dir: Path) -> Iterator[ModelClient]:
    """Run `program` with its default settings and no sandbox, and yield a client for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        program,
        "--model",
        weights.resolve_model_path(model),
        "--ctx-size",
        "16384",
        "--jinja",
        "--port",
        str(port),
    ]
    if template := weights.get_bundled_template(model):
        (temp_dir / "template.jinja").write_text(template)
        command += ["--chat-template-file", temp_dir / "template.jinja"]
    if threads := hardware.get_thread_limit():
        command += ["--threads", str(threads)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            with closing(ModelClient(f"http://127.0.0.1:{port}")) as client:
                while not client.request_json("/health"):
                    assert process.poll() is None, f"{program} did not start"
                    time.sleep(0.1)
                yield client
        finally:
            process.kill()


def _build_request(round_number: int) -> bytes:
    """Build a request of about 1,000 tokens. Rounds share no prefix, so the server evaluates every token."""
    messages: list[workload.Message] = [{"role": "system", "content": f"{round_number}. {workload.SYSTEM}"}]
    for topic in ("execmodel", "specialnames"):
        call = {"id": topic, "type": "function", "function": {"name": "shell", "arguments": '{"command": "cat notes"}'}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": topic, "content": topics[topic][:1800]})
    settings = {
        "max_tokens": GENERATED_TOKENS,
        "ignore_eos": True,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 10,
    }
    return msgspec.json.encode({"messages": messages, **settings, "chat_template_kwargs": {"enable_thinking": False}})


def _measure_throughput(client: ModelClient, prepare: Callable[[bytes], object], body: bytes) -> tuple[float, float]:
    """Return prompt and generation tokens per second. All non-generation time counts as prompt processing."""
    started_at = time.perf_counter()
    prepare(body)
    reply = client.send_request("/v1/chat/completions", body, timeout=3600).raise_for_status().json()
    prompt_seconds = time.perf_counter() - started_at - reply["timings"]["predicted_ms"] / 1000
    return reply["usage"]["prompt_tokens"] / prompt_seconds, reply["timings"]["predicted_per_second"]


def iter_speed_rows(temp_dir: Path, model: str, rounds: int, reference: Path | None) -> Iterator[Row]:
    managed_speeds, plain_speeds = [], []
    with (
        ServerPool() as pool,
        acquire_environment(pool, resolve_options({"model": model})) as environment,
        run_plain_server(reference or build_reference_server(), model, temp_dir) as plain,
    ):
        managed = environment.subject
        for number in range(rounds):
            managed_speeds.append(_measure_throughput(managed.client, managed.prime_cache, _build_request(number)))
            plain_speeds.append(_measure_throughput(plain, lambda _: None, _build_request(number)))
    yield ("Tokens a second", "The managed server", "A plain llama-server", "Ratio")
    yield ("---",) * 4
    for index, name in enumerate(("Prompt", "Generation")):
        managed_speed, plain_speed = (
            statistics.median(speeds[index] for speeds in side) for side in (managed_speeds, plain_speeds)
        )
        yield (name, f"{managed_speed:.1f}", f"{plain_speed:.1f}", f"{managed_speed / plain_speed:.2f}")


def iter_study_rows(temp_dir: Path, model: str) -> Iterator[Row]:
    (file := temp_dir / "sources.toml").write_text(STUDY.format(model=model))
    ServerLauncher(resolve_options({"model": model}))  # Exclude download and compile time.
    with Harness(temp_dir / "runs.sqlite") as harness:
        with _record_load_times() as loads:
            started_at = time.perf_counter()
            status = harness.run_study(file)
            seconds = time.perf_counter() - started_at - sum(loads)
        work, distinct = sum_server_work(harness, "sources"), count_distinct_tokens(harness, model)
    evaluated = work.evaluated.total()
    yield ("Measure", "Value")
    yield ("---",) * 2
    yield ("Runs completed", f"{status.completed} of {status.planned}")
    yield ("Distinct prompt tokens", f"{distinct:,}")
    yield ("Prompt tokens that the servers evaluated", f"{evaluated:,}, or {evaluated / distinct:.2f} times as many")
    yield ("Wall time, loading aside", f"{seconds:.0f} s")
    yield ("Share outside prompt evaluation and generation", f"{1 - work.seconds / seconds:.1%}")


@contextmanager
def _record_load_times() -> Iterator[list[float]]:
    loads, wait_until_ready = [], ServerLauncher.wait_until_ready

    def time_model_load(*arguments: Any) -> ev.ServerInfo:
        started_at = time.perf_counter()
        server = wait_until_ready(*arguments)
        loads.append(time.perf_counter() - started_at)
        return server

    with mock.patch.object(ServerLauncher, "wait_until_ready", time_model_load):
        yield loads


def count_distinct_tokens(harness: Harness, model: str) -> int:
    """Count the prompt tokens of every request in `harness`, counting each shared prefix once."""
    exchanges = (exchange for listing in harness.ls() for exchange in harness.get(listing.run_id).state.exchanges)
    bodies = {sent.body for exchange in exchanges for sent in (exchange, exchange.decoy) if sent}
    with ServerPool() as pool, acquire_environment(pool, resolve_options({"model": model})) as environment:
        prompts = sorted(environment.subject.tokenize_prompt(body) for body in bodies)
    return sum(len(later) - _get_common_prefix_length(earlier, later) for earlier, later in pairwise([[], *prompts]))


def _get_common_prefix_length(first: list[int], second: list[int]) -> int:
    differences = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))
