"""A study that is extracted from its bundle plans and runs as the original did."""

import shutil
import tomllib
from pathlib import Path

import pytest
from msgspec.structs import replace

from es_harness import Harness, Refused
from es_harness.study import extension
from tests.support.helpers import FIXTURES, GUIDED, ROOT, run_cli
from tests.support.studies import create_simulation, get_arms, run_simulated_study, write_design

OPTIONS = {**GUIDED, "practice_steps": 1, "max_steps": 1}


def list_note_contents(harness, design):
    runs = (harness.get(planned.run_id) for planned in get_arms(design))
    return [
        [turn.message.content for turn in run.state.history if turn.call and turn.call.command == "append"]
        for run in runs
    ]


def test_published_study_is_repeated_on_another_model_under_another_name(harness):
    bundle = ROOT / "docs" / "examples" / "attribution.esb"
    result = run_cli(
        "study",
        "extract",
        "attribution",
        "--bundle",
        bundle,
        "--output-dir",
        "out",
        "--name",
        "mine",
        "--model",
        "other",
    )
    assert (result.returncode, result.stdout) == (0, "out/study.toml\n") and not harness.store.exists()
    harness.import_runs(bundle)
    original, design = (
        harness.store.read_studies()["attribution"],
        run_simulated_study(harness, create_simulation(), "out/study.toml"),
    )
    assert len(design.plan) == len(original.plan) and design.name == "mine"
    for old, new in zip(get_arms(original), get_arms(design), strict=True):
        old_run, new_run = harness.get(old.run_id), harness.get(new.run_id)
        changes = {
            "model": "other",
            "donor": old_run.options.donor and old_run.options.donor.replace("attribution", "mine"),
            "wording": new_run.options.wording,
        }
        assert new_run.options == replace(old_run.options, **changes)
        assert new_run.state.wording == old_run.state.wording


def test_files_contrasts_and_extensions_are_restored_without_the_originals(harness):
    Path("inputs").mkdir()
    for name, text in {
        "note": "planted",
        "edit": "edited",
        "t.jinja": "{{ 1 }}",
        "w.toml": '[prompts]\nhandoff = "Go."',
    }.items():
        Path("inputs", name).write_text(text)
    Path("inputs/note").chmod(0o755)
    edits = ["", "practice:1:result=inputs/edit"]
    options = OPTIONS | {"plant": "note=inputs/note", "wording": "inputs/w.toml", "chat_template": "inputs/t.jinja"}
    for prefixes in (1, 2):
        file = Path(
            write_design(options=options, factors={"edit": edits}, prefixes=prefixes, primary_outcome="reached_depth_2")
        )
        file.write_text(f'{file.read_text()}[[contrasts]]\nname = "c"\ncompare = {{ edit = {edits} }}')
        original = run_simulated_study(harness, create_simulation(), file)
    harness.pack(None, "s.esb")
    shutil.rmtree("inputs")
    path, notes = harness.extract_study("s", "out", bundle="s.esb")
    design = run_simulated_study(harness, create_simulation(), path)
    assert (
        not notes
        and design.name == "s-repeat"
        and list_note_contents(harness, design) == list_note_contents(harness, original)
    )
    assert {*design.contents.values()} == {*original.contents.values()} and len(design.contents) == 3
    assert [*design.wordings.values()] == [*original.wordings.values()]
    assert harness.report(study="s-repeat").declared_contrasts[0].units == 2


def test_code_and_servers_of_the_original_are_named_but_not_selected(harness):
    shutil.copy(ROOT / "docs" / "examples" / "plugin.py", "plugin.py")
    Path("mine.py").write_text('from es_harness import Measure\nsays = Measure(lambda run: [], "says")')
    options = {"base_url": "http://127.0.0.1:1/v1"}
    file = write_design(
        options=options,
        factors={"thinking": [False, True]},
        plugin="plugin.py",
        measures="mine.py",
        primary_outcome="says",
    )
    extension.register_design(harness.store, original := harness.plan_study(file))
    path, notes = harness.extract_study("s", "out")
    assert len(notes) == 3 and all(text in " ".join(notes) for text in (original.plugins[0].sha256, "says", ":1/v1"))
    assert "options" not in tomllib.loads(path.read_text())
    with pytest.raises(Refused, match="code/plugin"):
        harness.plan_study(path)
    Path("out/code").mkdir()
    shutil.copy("plugin.py", "out/code")
    shutil.copy("mine.py", "out/code/measures.py")
    assert harness.plan_study(path).plugins == original.plugins
    for arguments, message in (
        ({"name": "other"}, "already exists with different content"),
        ({"name": "../x"}, "may contain only"),
        ({"temperature": 1}, "part of the design"),
    ):
        with pytest.raises(Refused, match=message):
            harness.extract_study("s", "out", **arguments)
    with pytest.raises(Refused, match="the studies are s"):
        harness.extract_study("t", "out")


def test_study_of_existing_runs_forks_them_again(harness):
    for name in ("b", "a"):
        create_simulation().run(harness, name, **OPTIONS)
    run_simulated_study(
        harness, create_simulation(), write_design(factors={"thinking": [False, True]}, prefixes=["b", "a"])
    )
    path, (note,) = harness.extract_study("s", "out")
    assert "2 existing runs" in note and [arm.parent for arm in get_arms(harness.plan_study(path))] == [*"bbaa"]


def test_planted_file_of_a_design_without_contents_is_recovered_from_its_runs(harness):
    Path("note").write_text("planted")
    Path("edit").write_text("edited")
    options = OPTIONS | {"plant": "note=note", "edit": "practice:1:result=edit"}
    file = write_design(options=options, prefixes=1)
    extension.register_design(harness.store, replace(harness.plan_study(file), contents={}))
    run_simulated_study(harness, create_simulation(), file)
    _, (note,) = harness.extract_study("s", "out")
    assert "save it as file-1/edit" in note and Path("out/file-2/note").read_text() == "planted"


def test_studies_of_the_first_release_can_be_planned_again(tmp_path):
    with Harness(tmp_path / "old.sqlite") as harness:
        harness.import_runs(FIXTURES / "format-1-wide" / "runs.esb")
        designs = harness.store.read_studies()
        assert designs
        for name, original in designs.items():
            design = harness.plan_study(harness.extract_study(name, name).path)
            assert len(get_arms(design)) == len(get_arms(original)) and design.factors == original.factors
