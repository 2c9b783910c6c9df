"""Callbacks that send each step's metrics to an experiment tracker."""

import re

from ._options import Result


def numbers_in(metrics: Result) -> dict[str, float]:
    return {
        name: value
        for name, value in metrics.items()
        if isinstance(value, int | float) and name not in ("step", "version")
    }


def log_to_wandb(metrics: Result) -> None:
    """To the run that `wandb.init()` began."""
    import wandb

    wandb.log(numbers_in(metrics), step=metrics["step"])


def log_to_mlflow(metrics: Result) -> None:
    """To MLflow's active run, or else to a new one."""
    import mlflow

    # It takes only plain names, and a source of data may be named by any path.
    plain = {re.sub(r"[^\w/-]|(?<=/)/", "_", k): v for k, v in numbers_in(metrics).items()}
    mlflow.log_metrics(plain, step=metrics["step"])
