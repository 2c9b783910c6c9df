"""Trains, post-trains and serves language models.

Keywords are the command line's options with underscores, and results are its `--json` objects.
"""

from ._commands import evaluate, export, plan, report, simulate
from ._data import Source
from ._errors import Error, InputError
from ._model import Loop, Model, Sample, load
from ._trackers import log_to_mlflow, log_to_wandb
from ._training import Job, train
from .lib import _native

__version__: str = _native.version
__all__ = [
    "Error",
    "InputError",
    "Job",
    "Loop",
    "Model",
    "Sample",
    "Source",
    "evaluate",
    "export",
    "load",
    "log_to_mlflow",
    "log_to_wandb",
    "plan",
    "report",
    "simulate",
    "train",
]
