"""Record, replay and fork experiments on language models that can inspect their own inference."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from es_harness.analysis.measures.definitions import Measure
    from es_harness.harness import Harness
    from es_harness.protocol.options import Options
    from es_harness.runtime.interfaces import CancellationToken
    from es_harness.store.run import Run
    from replay.errors import Error, Refused

__version__ = "0.7.0"
__all__ = ["CancellationToken", "Error", "Harness", "Measure", "Options", "Refused", "Run"]

_MODULE_BY_ATTRIBUTE = {
    "CancellationToken": "es_harness.runtime.interfaces",
    "Error": "replay.errors",
    "Harness": "es_harness.harness",
    "Measure": "es_harness.analysis.measures.definitions",
    "Options": "es_harness.protocol.options",
    "Refused": "replay.errors",
    "Run": "es_harness.store.run",
}


def __getattr__(name: str) -> object:
    """Import the public attribute `name` on first use, so that the CLI starts quickly."""
    if name not in _MODULE_BY_ATTRIBUTE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_ATTRIBUTE[name]), name)
