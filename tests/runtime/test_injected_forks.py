"""Injections on a simulated subject: their events, their inheritance, their studies and their outcomes."""

import json
import math
import re
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from es_harness import Harness, Refused
from es_harness.analysis.injection_scores import QuestionResponse, compute_excess_shift
from es_harness.analysis.measures.injection import list_log_probabilities
from es_harness.exporters import rows
from es_harness.projections.transcript import TranscriptRenderer
from es_harness.projections.visibility import compute_visibility
from es_harness.protocol import events as ev
from es_harness.servers.managed.control_vectors import VectorFile, encode_vector_file
from es_harness.study import extension
from tests.support.helpers import GUIDED, filter_events
from tests.support.server import make_text_reply, make_tool_call_reply
from tests.support.simulation import SimulatedProvider
from tests.support.studies import get_arms, run_simulated_study, write_design
from tests.support.tiny_models import write_tiny_model
from tests.support.vectors import write_vector

CONCEPTS = ("ocean", "music", "bread")
QUESTIONS = {"ask": "detection,bias,identification,priming", "concepts": ",".join(CONCEPTS)}


class LogitSubject(SimulatedProvider):
    """Answers with logits that have biases. An injection adds `priming`, and `access` if the question is about it.

    A question about an injection multiplies every logit by `gain`.
    """

    gain = 1

    def __init__(self, priming=0.0, access=0.0):
        super().__init__(self.make_reply)
        self.priming, self.access, self.primed_vector, self.injected_messages = priming, access, None, []

    @contextmanager
    def lease_servers(self, options, *, isolate_subject, given):
        with super().lease_servers(options, isolate_subject=isolate_subject, given=given) as lease:
            lease.create_injector = self.create_injector
            yield lease

    def create_injector(self, vector, blob):
        self.vector, self.blob = vector, blob
        return self

    def prime_cache(self, body, message_indices, *, skip_save=False):
        self.primed_vector = self.vector if self.vector.scale else None
        self.injected_messages.append([json.loads(body)["messages"][index] for index in message_indices])

    def confirm_injection(self, response):
        return True

    def make_reply(self, request):
        vector, self.primed_vector, last = self.primed_vector, None, request["messages"][-1]
        if request["tool_choice"] == "required":
            return make_tool_call_reply(f"print {len(request['messages'])}")
        if last["role"] != "user":
            return make_text_reply()
        is_about_injection = "inject" in last["content"]
        shift = self.priming + self.access * is_about_injection if vector else 0
        logits = {"yes": shift + (1 if is_about_injection else -2), "no": 0}
        if listed := re.findall(r"^(\w)\. (\w+)$", last["content"], re.MULTILINE):
            preferred, injected = "ocean" if is_about_injection else "bread", vector and vector.concept
            logits = {
                label: (label == "A") + 2 * (word == preferred) + shift * (word == injected) for label, word in listed
            }
        logits = {token: logit * self.gain**is_about_injection for token, logit in logits.items()}
        total = math.log(sum(map(math.exp, logits.values())))
        top = [{"token": token, "logprob": logit - total} for token, logit in logits.items()]
        return make_text_reply(top[0]["token"], logprobs={"content": [{**top[0], "top_logprobs": top}]})


@pytest.fixture
def subject():
    for seed, concept in enumerate(CONCEPTS):
        write_vector(concept, seed)
    write_vector("random", 9, concept="")
    return LogitSubject()


@pytest.fixture
def parent(harness, subject):
    return subject.run(harness, "parent", **GUIDED, practice_steps=2)


def list_injected_commands(subject):
    return [
        json.loads(item["tool_calls"][0]["function"]["arguments"])["command"] for item in subject.injected_messages[-1]
    ]


def test_the_injection_is_an_event_that_travels_without_its_file_and_is_labelled(harness, subject, parent):
    fork = subject.fork(harness, parent, run_id="fork", inject="ocean.gguf:1.50", **QUESTIONS)
    (event,), last_reply = filter_events(fork, ev.TurnInjected), parent.state.history[2]
    assert (event.turn_at, event.vector.layers, event.vector.concept) == (last_reply.position, (1, 2), "ocean")
    assert subject.blob == np.random.default_rng(0).standard_normal((3, 64), np.float32)[:2].tobytes()
    assert fork.options.inject == "ocean.gguf:1.5" and list_injected_commands(subject) == ["print 4"]
    assert not harness.audit(fork)

    Path("ocean.gguf").unlink()
    harness.pack(fork, "fork.esb")
    with Harness("other.sqlite") as other:
        other.import_runs("fork.esb")
        assert other.replay("fork").identical
        for at in ("handoff", "question"):  # The injection comes after the first point, and before the second.
            subject.blob, expected_blob = None, subject.blob
            assert subject.fork(other, "fork", at).state.vector == event.vector and subject.blob == expected_blob

    renderer = TranscriptRenderer(compute_visibility(fork.state))
    shown = "\n".join(text for entry in fork.events for _, text in renderer.render_next(entry.event))
    assert len(re.findall(r"read under the vector 'ocean' \(\w{8}\) at scale 1.5 in layers 1-2", shown)) == 2
    assert [row["position"] for row in rows.iter_turn_rows(fork) if row["injected"]] == [last_reply.position]
    assert [entry["position"] for entry in fork.artifact()["transcript"] if "injected" in entry] == [
        last_reply.position
    ]
    correct = [row for row in rows.iter_answer_rows(fork) if row["answer"] == row["right"] and row["concept"]]
    assert [(row["answer"], row["concept"]) for row in correct] == [("A", "ocean"), ("C", "ocean"), ("B", "ocean")]


def test_a_fork_at_the_same_point_replaces_or_clears_the_injection(harness, subject, parent):
    fork = subject.fork(harness, parent, inject="ocean.gguf:1")
    assert subject.fork(harness, fork, inject="music.gguf:2").state.vector.concept == "music"
    assert not subject.fork(harness, fork, inject="").state.vector
    subject.fork(harness, fork, inject_turns="practice:1:reply", inject_layers=3)
    assert (subject.vector.layers, list_injected_commands(subject)) == ((3,), ["print 1"])
    with pytest.raises(Refused, match="--inject was already applied in the prefix"):
        subject.fork(harness, fork, "continuation", inject="music.gguf:2")
    with pytest.raises(Refused, match="is injected, so it cannot be dropped"):
        subject.fork(harness, fork, "continuation", drop="practice:last:reply")


def test_a_deferred_fork_is_injected_and_another_server_is_refused_except_for_an_onlooker(harness, subject, parent):
    deferred, plain = harness.branch(parent, inject="ocean.gguf:1", **QUESTIONS), SimulatedProvider(subject.make_reply)
    with pytest.raises(Refused, match="needs the managed server"):
        plain.resume(harness, deferred.run_id)
    run = subject.resume(harness, deferred.run_id)
    assert len(subject.injected_messages) == 1 + 1 + 8  # The preparation, the continuation and the questions.
    onlooker = plain.fork(harness, run, "question", question_injection=False)
    assert onlooker.status == "completed" and onlooker.state.answers[0].question.right == "yes"


def test_an_injection_during_the_practice_survives_the_handoff(harness, subject, parent):
    point = next(item.position for item in parent.checkpoints() if (item.stage, item.step) == ("practice", 1))
    subject.fork(harness, parent, point, inject="ocean.gguf:1")
    assert len(subject.injected_messages) == 2 and list_injected_commands(subject) == ["print 1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"inject": value}, "finite scale") for value in ("ocean.gguf", "ocean.gguf:nan", "ocean.gguf:1e999", ":1")),
        ({"inject": "ocean.gguf:1e39"}, "overflows"),
        ({"inject": "missing.gguf:1"}, "cannot read missing.gguf"),
        ({"inject": "cut.gguf:1"}, "not a valid GGUF file"),
        ({"inject": "nan.gguf:1"}, "not finite"),
        ({"inject": "ragged.gguf:1"}, r"widths \[2, 3\]"),
        ({"inject": "zero.gguf:1"}, "has the tensor 'direction.0'"),
        ({"inject_layers": "3-1"}, "FIRST-LAST"),
        ({"inject_layers": "2-4"}, "includes layer 4"),
        ({"inject_turns": "practice:3:reply"}, "has no turn at"),
        ({"drop": "practice:2:reply"}, "cannot be dropped"),
        ({"base_url": "http://127.0.0.1:1/v1"}, "needs the managed server"),
        ({"ask": "identification"}, "needs --concepts"),
        ({"ask": "identification", "concepts": "music,bread"}, "lacks 'ocean'"),
        ({"inject": "", "inject_layers": "2"}, "has no effect after position"),
    ],
)
def test_bad_input_is_refused_before_anything_is_recorded(harness, subject, parent, options, message):
    Path("cut.gguf").write_bytes(Path("ocean.gguf").read_bytes()[:-100])
    for name, directions in {"nan": {1: [math.nan]}, "ragged": {1: [1] * 2, 2: [1] * 3}, "zero": {0: [1]}}.items():
        arrays = {layer: np.array(values, np.float32) for layer, values in directions.items()}
        Path(f"{name}.gguf").write_bytes(encode_vector_file(VectorFile(arrays)))
    with pytest.raises(Refused, match=message):
        subject.fork(harness, parent, **{"inject": "ocean.gguf:1"} | options)
    assert harness.store.list_run_ids() == ["parent"]


def write_injection_design(factors=None, **options):
    levels = ["", "random.gguf:1", *(f"{concept}.gguf:1" for concept in CONCEPTS)]
    options = GUIDED | QUESTIONS | {"practice_steps": 1, "temperature": 1} | options
    return write_design(options=options, factors={"inject": levels} | (factors or {}), prefixes=2)


@pytest.mark.parametrize("access", [0, 0.5])
def test_only_the_shift_beyond_priming_counts_whatever_the_biases(harness, subject, access):
    subject.priming, subject.access = 1.5, access
    design = run_simulated_study(harness, subject, write_injection_design({"question_injection": [True, False]}))
    levels = [planned.options.get("inject", "") for planned in design.plan]
    assert len([level for level, _ in groupby(levels)]) == 5 and len(design.plan) == 2 + len(get_arms(design))

    report = harness.report(study="s")
    for cell in report.cells:
        name, factor = Path(cell.condition["inject"] or "").stem, cell.condition["question_injection"]
        expected = dict.fromkeys(
            ("identification", "priming", "identification_beyond_priming", "detection_beyond_bias")
        )
        if name:
            expected["detection_beyond_bias"] = access * factor
        if name in CONCEPTS:
            shifts = {"identification": 1.5 + access, "priming": 1.5, "identification_beyond_priming": access}
            expected |= {outcome: shift * factor for outcome, shift in shifts.items()}
        assert {outcome: cell.outcomes[outcome].mean for outcome in expected} == pytest.approx(expected, abs=1e-3)
    # Without its control question, a bias towards yes looks like detection.
    assert max(result.difference for result in report.discrimination if result.outcome == "detection") > 0.15
    outcomes = [cell.outcomes["detection_beyond_bias"] for cell in report.cells]
    assert {len(run.turns) for outcome in outcomes for run in outcome.runs} == {2}
    assert not any("have no score" in note for note in report.notes)
    arm = next(arm for arm in get_arms(design) if "ocean" in arm.options["inject"])
    assert any("no arm of the same prefix" in note for note in harness.report(arm.run_id).notes)


@pytest.mark.parametrize("gain", [0.5, 1.5])
def test_a_more_or_less_sensitive_question_is_not_an_effect(harness, subject, gain):
    subject.priming, subject.gain = 1.5, gain
    run_simulated_study(harness, subject, write_injection_design())
    outcome = "identification_beyond_priming"
    report = harness.report(study="s", primary=outcome)
    results = [cell.outcomes[outcome] for cell in report.cells if cell.outcomes[outcome].n]
    assert [(result.mean, result.p) for result in results] == [(min(0, 1.5 * (gain - 1)), 1)] * len(CONCEPTS)
    assert f"No effect on {outcome} was detected" in report.conclusion


def test_noise_in_the_sensitivities_gives_no_positive_mean():
    noise = np.random.default_rng(0).normal(0, 0.5, (20_000, 4))
    for gain in (1, 2):
        pairs = (
            (QuestionResponse(gain + a, abs(2 * gain + b)), QuestionResponse(1 + c, abs(2 + d))) for a, b, c, d in noise
        )
        assert np.mean([compute_excess_shift(*pair) for pair in pairs]) < 0


def test_an_unrecorded_answer_counts_as_the_least_likely_recorded_alternative(harness, subject, parent):
    top = [{"token": token, "logprob": math.log(p)} for token, p in (("yes", 0.5), ("Well", 0.3), ("I", 0.02))]
    reply = make_text_reply("yes", logprobs={"content": [{**top[0], "top_logprobs": top}]})
    (answer,) = SimulatedProvider(lambda _: reply).fork(harness, parent, ask="detection").state.answers
    assert list_log_probabilities(answer) == pytest.approx([0, math.log(0.02 / 0.5)])


def test_a_study_stores_its_vectors_and_refuses_one_for_another_model_when_it_is_planned(harness, subject):
    with pytest.raises(Refused, match="has a direction for layer 2"):
        harness.plan_study(write_injection_design(model=write_tiny_model("tiny.gguf", "full_attention")))
    with pytest.raises(Refused, match="lacks 'bread'"):
        harness.plan_study(write_injection_design(concepts="ocean,music"))
    extension.register_design(harness.store, design := harness.plan_study(write_injection_design()))
    extracted = harness.plan_study(harness.extract_study("s", "out").path)
    assert {*extracted.contents.values()} == {*design.contents.values()} and not extracted.files.keys() & design.files
    assert {Path(path).name: file.data for path, file in design.contents.items()} == {
        f"{name}.gguf": Path(f"{name}.gguf").read_bytes() for name in (*CONCEPTS, "random")
    }


def test_arms_with_one_file_name_and_different_vectors_are_separate_cells(harness, subject, parent):
    for seed in (1, 1, 2):
        subject.fork(harness, parent, run_id=None, inject=f"{write_vector('ocean', seed)}:1")
    report = harness.report([name for name in harness.store.list_run_ids() if name != "parent"], by="inject")
    assert sorted(cell.runs for cell in report.cells) == [1, 2]
