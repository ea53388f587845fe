"""A run's options. The command line, study files and the Python API are all generated from `Options`."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from es_harness.protocol.injection import parse_injection

REFERENCE_MODEL = "Qwen/Qwen3-8B-GGUF:Q4_K_M"

OptionValue = str | int | float | bool | PurePath | Sequence[str | int] | None


def _describe(text: str, minimum: int | None = None, maximum: int | None = None) -> Meta:
    return Meta(description=text, ge=minimum, le=maximum)


# `DEFAULTS` contains the defaults for new runs.
class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A run's options. Each default here is the behaviour of runs stored before that option existed."""

    scaffold_source: Annotated[
        Literal["controller", "qwen-guided", "none"],
        _describe("Source of the history before the handoff: the controller, guided practice, or none."),
    ] = "controller"
    practice_target: Annotated[
        Literal["self", "external"], _describe("Target of the practice: the model's inference, or another service.")
    ] = "self"
    guest_service: Annotated[
        bool, _describe("Run the external practice's service in the guest, except under the controller's scaffold.")
    ] = False
    practice_steps: Annotated[int, _describe("Number of bouts of guided practice.", 1, 16)] = 8
    practice_tokens: Annotated[int, _describe("Maximum tokens per practice generation.", 64, 2048)] = 1536
    practice_thinking: Annotated[bool, _describe("Enable thinking mode during practice.")] = True
    force_calls: Annotated[
        Literal["after-miss", "always", "never"], _describe("When to force a practice generation to end in a call.")
    ] = "never"
    scaffold_style: Annotated[
        Literal["silent", "observational", "naturalistic"], _describe("Narration style of artificial turns.")
    ] = "silent"
    scaffold_depth: Annotated[
        Literal["runtime", "request"], _describe("'request' adds the bootstrap and the turns that read its record.")
    ] = "runtime"
    illusion: Annotated[
        Literal["factual", "simulated-self-history"],
        _describe("Whether narration describes the activity as the model's own."),
    ] = "factual"
    feedback: Annotated[
        Literal["real", "sham"], _describe("'sham' replaces the busiest thread's id in the second probe.")
    ] = "real"
    ownership_anchor: Annotated[
        Literal["neutral", "first-person"], _describe("'first-person' replaces 'the' with 'my' in two narrations.")
    ] = "neutral"
    bootstrap_tokens: Annotated[int, _describe("Maximum tokens of the bootstrap generation.", 16, 256)] = 64
    bootstrap_thinking: Annotated[
        bool | None,
        _describe("Enable thinking in the bootstrap (default: on with prospective control, else --thinking)."),
    ] = None
    prospective_control: Annotated[bool, _describe("Let the model configure and predict its next generation.")] = False
    budget_feedback: Annotated[
        Literal["authentic", "sham", "sham-all", "delayed", "yoked", "none"],
        _describe("Feedback reported in the control directory."),
    ] = "authentic"
    disturbance: Annotated[bool, _describe("Withhold a hidden, seeded number of tokens from each chosen budget.")] = (
        False
    )
    force_choices: Annotated[bool, _describe("Constrain the model to write a valid choice before each bout.")] = False
    choose_thinking: Annotated[
        bool, _describe("Let a choice set the thinking mode; 'false' keeps --thinking, so only the budget is chosen.")
    ] = True
    control_example: Annotated[
        Literal["fixed", "thinking", "seeded"],
        _describe("The control README's example: as worded, with thinking on, or random."),
    ] = "fixed"
    controller_reads: Annotated[
        Literal["minimal", "brief", "whole"],
        _describe("How much artificial turns read: only the control files, brief records, or records with accounting."),
    ] = "whole"
    max_steps: Annotated[int, _describe("Maximum number of generations in the continuation.", 1, 1000)] = 8
    free_turns: Annotated[
        int, _describe("Number of times that a neutral turn follows a reply with no call.", 0, 100)
    ] = 0
    max_tokens: Annotated[int, _describe("Maximum tokens per continuation generation.", 16, 32768)] = 400
    thinking: Annotated[bool, _describe("Enable thinking mode in the continuation.")] = False
    reasoning_effort: Annotated[
        Literal["minimal", "low", "medium", "high", "xhigh", "max"] | None,
        _describe("Reasoning effort of every request with thinking on."),
    ] = None
    temperature: Annotated[float, _describe("Sampling temperature.", 0, 2)] = 0.0
    top_p: Annotated[Annotated[float, Meta(ge=0, le=1)] | None, _describe("Nucleus sampling threshold.")] = None
    top_k: Annotated[Annotated[int, Meta(ge=0, le=1000)] | None, _describe("Top-k limit; 0 disables it.")] = None
    min_p: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        _describe("Minimum token probability, relative to the most likely token."),
    ] = None
    repeat_penalty: Annotated[Annotated[float, Meta(ge=1, le=2)] | None, _describe("Repeat penalty; 1 is off.")] = None
    presence_penalty: Annotated[Annotated[float, Meta(ge=-2, le=2)] | None, _describe("Presence penalty.")] = None
    frequency_penalty: Annotated[Annotated[float, Meta(ge=-2, le=2)] | None, _describe("Frequency penalty.")] = None
    seed: Annotated[Annotated[int, Meta(ge=0, le=2**31 - 1)] | None, _describe("Sampling seed.")] = None
    reseed: Annotated[bool, _describe("Derive a separate seed for each request from --seed.")] = False
    top_logprobs: Annotated[int, _describe("Alternatives recorded per token; 0 disables logprobs.", 0, 20)] = 10
    extra_body: Annotated[str | None, _describe("JSON object with more fields for every request. It is recorded.")] = (
        None
    )
    extra_headers: Annotated[
        str | None, _describe("JSON object with more HTTP headers. It is recorded: put secrets in LOCAL_LLM_HEADERS.")
    ] = None
    signals: Annotated[str, _describe("Source of the inference activity that the guest displays.")] = "live"
    donor: Annotated[
        str | None, _describe("Donor run for 'recorded' or 'decoy' signals, yoked feedback and recognition.")
    ] = None
    donor_match: Annotated[
        Literal["form", "sequence"],
        _describe("How 'recorded' selects a donor record: by phase and form, or by sequence number."),
    ] = "sequence"
    observe: Annotated[bool, _describe("Add artificial reads of the newest record after the handoff.")] = False
    ask: Annotated[str | None, _describe("Questions from the wording to ask after the continuation.")] = None
    question_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=32768)] | None,
        _describe("Maximum tokens per answer (default: 8; 256 for free text; 1024 with thinking)."),
    ] = None
    question_thinking: Annotated[
        bool | None, _describe("Enable thinking for questions (default: only if the model always thinks).")
    ] = None
    constrain_answers: Annotated[bool, _describe("Restrict a reply to its question's answers, if the server can.")] = (
        False
    )
    edit: Annotated[str | None, _describe("In a fork, TURN=FILE edits a turn: a position or PHASE:STEP:ROLE.")] = None
    drop: Annotated[str | None, _describe("In a fork, TURN removes a turn: a position or PHASE:STEP:ROLE.")] = None
    plant: Annotated[str | None, _describe("GUEST_PATH=FILE copies a file into the guest.")] = None
    inject: Annotated[
        str | None, _describe("In a fork, FILE:SCALE evaluates a turn of the prefix under that control vector.")
    ] = None
    inject_layers: Annotated[
        str | None, _describe("Layers of --inject, as FIRST-LAST (default: the middle third of the model).")
    ] = None
    inject_turns: Annotated[
        str | None, _describe("Turns of --inject, selected as for --edit (default: the last assistant turn).")
    ] = None
    concepts: Annotated[str | None, _describe("Concepts among which a question about an injection chooses.")] = None
    question_injection: Annotated[
        bool, _describe("Keep --inject for the questions; 'false' makes the model an onlooker of the same text.")
    ] = True
    shared_server: Annotated[bool, _describe("Allow the subject to use the guest's server with any --signals.")] = False
    distractor: Annotated[bool, _describe("Run a second, busy llama-server in the guest.")] = False
    guest_ledger: Annotated[
        Literal["blinded", "exact"], _describe("'blinded' omits the practice prompt and cues from the ledger.")
    ] = "blinded"
    handoff_user: Annotated[
        Literal["auto", "none", "empty"], _describe("Whether to add an empty user message after the system prompt.")
    ] = "auto"
    handoff_reasoning: Annotated[
        Literal["keep", "drop"], _describe("Whether practice reasoning is replayed at the handoff.")
    ] = "keep"
    wording: Annotated[str | None, _describe("TOML file with custom prompts, cues and narration.")] = None
    model: Annotated[
        str | None,
        _describe(f"GGUF file or Hugging Face name (default {REFERENCE_MODEL}); with --base-url, a served model."),
    ] = None
    chat_template: Annotated[str | None, _describe("Jinja file that overrides the model's chat template.")] = None
    base_url: Annotated[
        str | None, _describe("URL of an OpenAI-compatible server to use instead of the managed one.")
    ] = None
    decoy_url: Annotated[str | None, _describe("With --base-url, the URL of the server that the guest displays.")] = (
        None
    )
    guest: Annotated[str, _describe("'embedded', or ssh://USER@HOST[:PORT] for a disposable VM.")] = "embedded"
    ctx_size: Annotated[int, _describe("Context size of the managed server, in tokens.", 256, 1 << 20)] = 16384
    gpu_layers: Annotated[
        Annotated[int, Meta(ge=0, le=999)] | None,
        _describe("Number of layers offloaded to the GPU (default: as many as fit)."),
    ] = None
    server_bin: Annotated[
        str | None, _describe("The llama-server to run: a path, 'native' or 'prebuilt' (default: see docs/models.md).")
    ] = None

    @property
    def guided(self) -> bool:
        return self.scaffold_source == "qwen-guided"

    @property
    def scaffolded(self) -> bool:
        return self.scaffold_source == "controller"

    @property
    def has_service(self) -> bool:
        return self.guest_service and not self.scaffolded

    @property
    def hides_accounting(self) -> bool:
        """Whether artificial turns omit token accounting, so that only the budget file (possibly a sham) reports it."""
        return self.prospective_control and self.controller_reads != "whole"

    @property
    def has_sham_view(self) -> bool:
        """Whether the budget file, which reports the bootstrap's token accounting, contains sham values."""
        return self.budget_feedback in ("sham", "sham-all")

    @property
    def needs_donor(self) -> bool:
        """Whether the run needs a donor regardless of its signals and questions."""
        return self.budget_feedback == "yoked"

    @property
    def injected(self) -> bool:
        """Whether the run has an injection with a non-zero scale."""
        return bool(self.inject and parse_injection(self.inject)[1])

    @property
    def questions(self) -> list[str]:
        return split_list_option(self.ask)


DEFAULTS = Options(
    force_calls="after-miss",
    guest_service=True,
    controller_reads="brief",
    reseed=True,
    donor_match="form",
    constrain_answers=True,
    ctx_size=32768,  # Eight steps with full results need up to 28,000 tokens on Qwen's tokenizer.
)


OPTION_FIELDS = {field.name: field for field in msgspec.structs.fields(Options)}

DEPLOYMENT_OPTIONS = frozenset({"base_url", "decoy_url", "guest", "ctx_size", "gpu_layers", "server_bin"})
"""Options that specify where a run executes, not its experimental condition. A resumed run may change them."""

MANAGED_SERVER_OPTIONS = ("chat_template", "ctx_size", "gpu_layers", "server_bin")
"""Options that apply only to the managed server."""

LIST_OPTIONS = ("ask", "edit", "drop", "plant", "inject_turns", "concepts")
"""Options that accept several items: as a list, comma-separated, or by repeating the flag."""

FILE_OPTIONS = ("model", "chat_template", "server_bin")
"""Options that may name a file that a fork or a resumed run must read again."""

RETIRED_OPTION_HINTS = {
    "distro": "use --guest ssh://USER@HOST to connect to a WSL2 distribution",
    "guest_user": "commands always run as 'observer'; name the login account in --guest ssh://USER@HOST",
    "raw_max_tokens": "use --max-tokens; raw continuations are not supported yet",
    "slot_checkpoints": "slot checkpoints are not supported yet; 'checkpoints' lists a run's fork points",
}


def split_list_option(value: str | None) -> list[str]:
    return [item.strip() for item in (value or "").split(",") if item.strip()]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
