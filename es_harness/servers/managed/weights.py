"""Resolve `--model` to a local GGUF file."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from es_harness import programs
from es_harness.errors import UnavailableError
from replay.atomic_write import open_atomically
from replay.errors import Refused

logger = logging.getLogger(__name__)
CONVERTED_MODELS = {
    "SmolLM2-135M-Instruct": "Q8_0",
    "SmolLM2-360M-Instruct": "Q8_0",
    "SmolLM2-1.7B-Instruct": "Q8_0",
    "SmolLM3-3B": "Q4_0",
}
"""The quantization of each model that is converted from its original weights and served with the bundled template."""
MAX_TIMEOUT_SECONDS = 2_000_000
"""A longer $HF_HUB_ETAG_TIMEOUT overflows the 32-bit milliseconds of epoll when httpcore2 connects."""
HUB_OWNER = "HuggingFaceTB"
HUB_NAME_PATTERN = re.compile(r"([\w][\w.-]*/[\w.-]+)(?::([\w./-]+))?")
AUXILIARY_FILE_PATTERN = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$")
"""Vision projectors and draft models, which a repository stores beside the model under the same quantization names."""
DEFAULT_QUANTIZATION = "Q4_K_M"
SHARD_SUFFIX_PATTERN = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def validate_model(model: str) -> Path | None:
    """Return the first shard of a local `model`, or None for a downloadable name. Raise `Refused` for anything else."""
    path = Path(model).expanduser()
    if path.is_file():
        files = list_shards(path.absolute())
        for file in files:
            _check_gguf_file(model, file)
        return files[0]
    if not (_match_converted_model(model) or HUB_NAME_PATTERN.fullmatch(model)) or model.partition(":")[0].endswith(
        ".gguf"
    ):
        raise Refused(
            f"--model {model} is neither a file nor a Hugging Face name such as OWNER/REPO:{DEFAULT_QUANTIZATION}"
        )
    return None


def _check_gguf_file(model: str, file: Path) -> None:
    try:
        with file.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise Refused(f"--model {model}: {file.name} is not a GGUF file")
    except OSError as error:
        raise Refused(f"--model {model}: cannot read {file}: {error.strerror}") from None


def list_shards(path: Path) -> list[Path]:
    """Return all shards of the model that `path` belongs to, in order."""
    if not (match := SHARD_SUFFIX_PATTERN.search(path.name)):
        return [path]
    stem, count = path.name[: match.start()], match[1]
    return [path.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in range(1, int(count) + 1)] or [path]


def get_bundled_template(model: str) -> str | None:
    """Return the bundled chat template if `model` is in `CONVERTED_MODELS`, and None otherwise.

    The upstream templates are not used, because they omit tool calls and SmolLM3's includes the current date.
    """
    if validate_model(model) or not _match_converted_model(model):
        return None
    return Path(__file__).with_name("smollm.jinja").read_text()


def resolve_model_path(model: str) -> Path:
    if path := validate_model(model):
        return path
    name = _match_converted_model(model)
    entry_name = name or _get_directory_name(model)
    if path := _find_cached_model(entry_name):  # A cached model must work offline, and in a read-only cache.
        return path
    with programs.lock_cache_entry(entry_name) as directory, _access_hub(model):
        return _find_cached_model(entry_name) or (
            _convert_model(name, directory) if name else _download_model(model, directory)
        )


def _find_cached_model(entry_name: str) -> Path | None:
    path = programs.find_cache_file(entry_name, "[!.]*.gguf")  # A name with a leading dot is an unfinished conversion.
    return list_shards(path)[0] if path and all(map(os.path.exists, list_shards(path))) else None


def find_local_model(model: str) -> Path | None:
    """Return the path of `model`, or None if it needs a download."""
    return validate_model(model) or _find_cached_model(_match_converted_model(model) or _get_directory_name(model))


def is_model_available(model: str) -> bool:
    """Return True if `model` is on disk, and False if it can be downloaded from Hugging Face.

    Raise UnavailableError or Refused if neither is the case.
    """
    name = _match_converted_model(model)
    if find_local_model(model):
        return True
    from huggingface_hub import list_repo_files

    with _access_hub(model):
        if name:
            list_repo_files(f"{HUB_OWNER}/{name}")
        else:
            repo, _, selector = model.partition(":")
            _select_gguf_file(repo, list_repo_files(repo), selector)
    return False


@contextmanager
def _access_hub(model: str) -> Iterator[None]:
    """Limit huggingface_hub's metadata timeout, and raise its errors as an UnavailableError that names `model`."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    try:
        yield
    except Refused:
        raise
    except Exception as error:  # huggingface_hub's errors share no base class.
        cause = " ".join(str(error).split())[:200]
        raise UnavailableError(
            f"cannot fetch {model} ({cause}): check the name, or give --model a GGUF file"
        ) from error


def _get_directory_name(model: str) -> str:
    return re.sub(r"[/:]", "--", model)


def _match_converted_model(model: str) -> str | None:
    normalized_name = model.lower().removeprefix(f"{HUB_OWNER.lower()}/")
    return next(
        (name for name in CONVERTED_MODELS if name.lower() in (normalized_name, f"{normalized_name}-instruct")), None
    )


def _convert_model(name: str, directory: Path) -> Path:
    from huggingface_hub import snapshot_download

    from es_harness.servers.managed.convert import convert_to_gguf

    logger.info("Fetching %s/%s", HUB_OWNER, name)
    patterns = ["config.json", "tokenizer.json", "model*.safetensors"]
    source = snapshot_download(f"{HUB_OWNER}/{name}", allow_patterns=patterns)
    logger.info("Quantizing %s to %s, on first use only", name, CONVERTED_MODELS[name])
    with open_atomically(target := directory / f"{name}-{CONVERTED_MODELS[name]}.gguf") as temporary_path:
        convert_to_gguf(Path(source), temporary_path, CONVERTED_MODELS[name])
    return target


def _download_model(model: str, directory: Path) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    for stale in directory.glob("*.gguf"):
        stale.unlink()
    repo, _, selector = model.partition(":")
    files = list_shards(Path(_select_gguf_file(repo, list_repo_files(repo), selector)))
    for file in files:
        logger.info("Fetching %s from %s", file, repo)
        source = hf_hub_download(repo, str(file))
        directory.mkdir(exist_ok=True)
        (directory / file.name).symlink_to(source)
    return directory / files[0].name


def _select_gguf_file(repo: str, files: list[str], selector: str) -> str:
    """Return one shard of the model in `files` whose quantization or file name matches `selector`."""
    models = {
        SHARD_SUFFIX_PATTERN.sub(".gguf", file): file
        for file in files
        if file.endswith(".gguf") and not AUXILIARY_FILE_PATTERN.search(file)
    }
    suffix = SHARD_SUFFIX_PATTERN.sub("", selector or DEFAULT_QUANTIZATION).lower().removesuffix(".gguf") + ".gguf"
    suffix_pattern = re.compile(rf"(?<![a-z0-9]){re.escape(suffix)}$")  # F16 is not BF16.
    matches = [name for name in models if suffix_pattern.search(name.lower()) or (len(models) == 1 and not selector)]
    matches = [name for name in matches if name.lower() == suffix] or matches  # A full name is never ambiguous.
    if len(matches) != 1:
        raise Refused(f"select one GGUF file with --model {repo}:FILE; available: {', '.join(models) or 'none'}")
    return models[matches[0]]


def hash_model(path: Path) -> str:
    """Return the SHA-256 of the model file or, for a sharded model, of its shards' concatenated digests."""
    digests = [hash_file(shard) for shard in list_shards(path)]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of `path`, cached by device, inode, size and ctime."""
    info = path.stat()
    with programs.lock_cache_entry("sha256") as directory:
        digest_file = directory / f"{info.st_dev}-{info.st_ino}-{info.st_size}-{info.st_ctime_ns}"
        if not (digest := programs.read_checksummed_file(digest_file)):
            with path.open("rb") as file:
                programs.write_checksummed_file(digest_file, digest := hashlib.file_digest(file, "sha256").digest())
        return digest.hex()
