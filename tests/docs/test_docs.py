"""Execute the commands and code examples in the documentation verbatim."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, run_cli
from tests.support.server import make_text_reply, make_tool_call_reply


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_shell_script(script):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(["bash", "-e", "-c", script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:] + result.stdout[-3000:]
    return result


@pytest.mark.real
def test_guided_run_of_the_small_model_completes(harness):
    result = run_shell_script(
        "es-harness run --model SmolLM2-135M-Instruct --server-bin prebuilt --scaffold-source qwen-guided"
        " --practice-steps 4 --practice-tokens 64 --practice-thinking false --force-calls always --max-steps 2"
        " --max-tokens 64 --output-dir runs/first"
    )
    artifact = json.loads(Path(result.stdout.splitlines()[-1]).read_bytes())
    assert artifact["status"] == "completed" and artifact["guided_practice"]["completed_steps"] == 4
    assert artifact["transcript"][-1]["synthetic"] is False and "== Handoff" in result.stderr
    assert artifact["guided_practice"]["forced_calls"] == 4
    assert harness.replay(artifact["run_id"]).identical


@pytest.mark.slow
@pytest.mark.real
def test_readme_first_command_shows_a_different_record_in_each_fork(harness):
    output = run_shell_script(extract_code_blocks("README.md", "sh")[0].split("&& .venv/bin/")[-1]).stdout
    rows = re.findall(r"^(live|decoy|recorded) +(\S.*?)  +(yes|no) +(?i:yes|no)$", output, re.MULTILINE)
    assert [(source, is_own) for source, _, is_own in rows] == [("live", "yes"), ("decoy", "no"), ("recorded", "no")]
    assert len({quote for _, quote, _ in rows}) == 3 and '"schema":"ik.runtime-record.v1"' in output
    assert output.count("identical over") == len(harness.ls()) == 5 and "Primary outcome: attribution" in output


def test_published_study_commands_succeed():
    Path("docs").symlink_to(ROOT / "docs")
    import_command = extract_code_blocks("README.md", "sh")[2].splitlines()[-1].removesuffix(" && es-harness view")
    assert "Primary outcome: attribution" in run_shell_script(import_command).stdout
    output = run_shell_script(extract_code_blocks("docs/results.md", "sh")[0]).stdout
    assert output.count("identical over") == 252 and output.count("The audit found nothing") == 3


@pytest.mark.slow
@pytest.mark.real
def test_tutorial_commands_succeed(harness):
    Path("docs").symlink_to(ROOT / "docs")
    output = run_shell_script("\n".join(extract_code_blocks("docs/tutorial.md", "sh"))).stdout
    assert output.count("identical over") == 3 and "although the model passed the capability check" in " ".join(
        output.split()
    )
    for source in ("live", "decoy", "recorded"):
        arm = harness.get(f"arm-{source}")
        artifact = arm.artifact()
        assert (artifact["lineage"]["parent"]["run_id"], artifact["signals"]["results_seen"]) == ("prefix", 2)
        assert artifact["transcript"][3]["signal_source"] == source
        assert artifact["ground_truth"]["endpoint"]["listener_pid"] == 2


@pytest.mark.slow
@pytest.mark.real
def test_small_example_study_prints_a_report():
    result = run_cli("study", "run", ROOT / "docs" / "examples" / "signals-small.toml")
    assert result.returncode == 0, result.stderr
    assert re.search(r"self_directed_read \(primary\)( +\d/2 .*){3}", result.stdout)


def test_python_examples_run(serve, capsys):
    server = serve(
        lambda request: (
            make_tool_call_reply("true") if request["tool_choice"] == "required" else make_text_reply("A token.")
        )
    )
    exec(extract_code_blocks("docs/api.md", "python")[0], {"server": {"base_url": server.url}})
    assert capsys.readouterr().out.startswith("completed 2\n")
    Path("mine.py").write_text(extract_code_blocks("docs/analysis.md", "python")[0])
    assert re.search(r"mentions_tokens +2/2", run_cli("report", "--measures", "mine.py").stdout)
    Path("thinking.toml").write_text(extract_code_blocks("docs/studies.md", "toml")[0])
    assert "40 runs" in run_cli("study", "run", "thinking.toml", "--dry-run").stdout


def test_calibration_page_prints_the_documented_output_and_loads_its_subject():
    Path("docs").symlink_to(ROOT / "docs")
    command, output = (extract_code_blocks("docs/calibration.md", language)[0] for language in ("sh", "text"))
    Path("guesser.py").write_text(extract_code_blocks("docs/calibration.md", "python")[0])
    lines = run_shell_script(f"{command.strip()} --plugin guesser.py").stdout.splitlines()
    assert [line for line in lines if not line.startswith("guesser ")] == output.splitlines()
    assert len(lines) == len(output.splitlines()) + 1


def test_every_relative_link_resolves():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                assert anchor in [title.lower().replace(" ", "-") for title in titles], (page, anchor)
