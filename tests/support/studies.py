import json
import stat
from hashlib import sha256
from pathlib import Path
from unittest.mock import patch

from es_harness.guest.base import CommandResult, GuestFile
from es_harness.protocol.events import Conventions
from es_harness.runtime.runner import Runner
from es_harness.study import extension, scheduler
from es_harness.study.prefixes import SAMPLING_OPTIONS
from tests.support.helpers import LEDGER
from tests.support.server import (
    HttpResponse,
    build_completion_body,
    make_shell_call,
    make_text_reply,
    make_tool_call_reply,
)
from tests.support.simulation import SimulatedGuest, SimulatedProvider, SimulatedServer

STUDY_TEMPLATE = """
name = "s"
repeats = {repeats}
{top}
[options]
base_url = "{url}"
scaffold_source = "qwen-guided"
practice_steps = {bout_count}
max_steps = 1
temperature = 0.7
{options}
[factors]
{factors}
"""


def write_study_file(
    url="http://127.0.0.1:1/v1", repeats=2, top="", options="", factors="thinking = [false, true]", bout_count=1
):
    with open("study.toml", "w") as file:
        file.write(STUDY_TEMPLATE.format(**locals()))
    return "study.toml"


def make_state_leaking_reply(request):
    return make_tool_call_reply(
        "ls ~ /tmp; pgrep -cxf 'sleep 9'; touch ~/left /tmp/left; sleep 9 >/dev/null 2>&1 &",
        content=str(request["seed"]),
    )


def write_design(name="s", options=None, factors=None, **keys):
    """Write a study file from Python values, and return its path."""

    def format_table(table):
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in (table or {}).items())

    top = format_table({"name": name, "repeats": 1} | keys)
    Path(f"{name}.toml").write_text(f"{top}[options]\n{format_table(options)}[factors]\n{format_table(factors)}")
    return f"{name}.toml"


class NoteGuest(SimulatedGuest):
    """A simulated guest with a constant clock, in which `append` adds a dot to ~/note and prints the file."""

    def get_time_ns(self):
        return 1_700_000_000 * 10**9

    def run_command(self, command):
        if command != "append":
            return super().run_command(command)
        data = (self.files["home/note"].data if "home/note" in self.files else b"") + b"."
        self.restore_files([GuestFile(("home/note",), stat.S_IFREG | 0o644, 0, data)])
        return CommandResult(0, (len(data), 0), (), data, b""), self.collect_changes()


def make_deterministic_reply(request):
    """Return a reply that depends on the whole request. Its calls change a file and read the ledger."""
    text = json.dumps(request)
    digest = sha256(text.encode()).hexdigest()[:12]
    calls = [make_shell_call("append", f"a{digest}"), make_shell_call(f"cat {LEDGER}/request-ledger.jsonl", digest)]
    fields = {"tool_calls": calls, "reasoning_content": "Hm."} if "tools" in request else {}
    body = json.loads(build_completion_body(request, make_text_reply(digest, **fields), len(text)))
    return HttpResponse(200, json.dumps(body | {"id": digest}).encode())


def create_simulation(script=make_deterministic_reply, **server_facts):
    conventions = Conventions({"thinking": True}, {}, sampler_keys={name: name for name in SAMPLING_OPTIONS})
    simulation = SimulatedProvider(script, conventions=conventions, **server_facts)
    simulation.guest, simulation.decoy = NoteGuest(), SimulatedServer(script, conventions=conventions)
    return simulation


def run_simulated_study(harness, simulation, file):
    """Run the study in `file` on `simulation`, assert that every run completed, and return its design."""
    design, messages = harness.plan_study(file), []
    extension.register_design(harness.store, design)
    # A simulated server does not load the machine, so it must not wait for a real study or test that does.
    with patch("es_harness.study.resource_locks._get_resource_names", return_value=[]):
        scheduler.run_study(Runner(harness.store, simulation), design, messages.append)
    assert all(": completed" in message for message in messages), messages
    return design


def get_arms(design):
    """Return the planned arms of `design`, sorted by run ID."""
    return sorted((planned for planned in design.plan if planned.cell is not None), key=lambda planned: planned.run_id)
