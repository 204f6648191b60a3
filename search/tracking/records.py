"""What the caller and the MLflow process share: run records, their formatting, and store URIs."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import pandas as pd

from search.config.messages import StudyError
from search.storage.files import slugify

DEFAULT_STORE_URI = "sqlite:///mlflow.db"
UI_HOST = "127.0.0.1"
DESCRIPTION_TAG = "mlflow.note.content"
ESTIMATE_SUFFIXES = ("", "_low", "_high")  # a point estimate and its interval
_SECRET = re.compile(r"://[^/:@]*:(.+)@|://([^/:@]+)@|[?&;](?:password|pwd|token)=([^&;]+)", re.I)

type Row = Mapping[Any, Any]


class TrackingError(StudyError):
    """Logging is incomplete. The study directory is unchanged, and can be logged later."""


@dataclass(frozen=True)
class LoggedRun:
    """The location of a run in an MLflow store."""

    store_uri: str  # with secrets redacted
    experiment_id: str
    run_id: str
    already_logged: bool
    subjects_withheld: bool


@dataclass(frozen=True, eq=False)
class TrackedValidation:
    """A final model's performance on subjects from outside its study."""

    key: str  # a digest of the model and the new data
    task: str
    features: str
    classes: tuple[str, ...]
    tables: tuple[str, ...]
    synthetic: bool
    metrics: Mapping[str, float]
    roc: pd.DataFrame  # class, false_positive_rate, true_positive_rate
    confusion: pd.DataFrame  # its index is not logged
    roc_png: bytes
    predictions: pd.DataFrame
    # The study's inclusion criteria that the rows fail, or give no value for. They may quote ids.
    criteria: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class MlflowModelSpec:
    """The files and signature from which the MLflow process saves a final model."""

    files: tuple[Path, ...]
    inputs: Mapping[str, bool]  # whether each column is required; empty to accept any table
    outputs: Mapping[str, str]  # the MLflow type of each column
    params: Mapping[str, str | float]  # each option's default
    requirements: tuple[str, ...]
    metadata: Mapping[str, object]


@dataclass(frozen=True)
class Artifact:
    name: str
    content: bytes | Path | MlflowModelSpec
    is_aggregate: bool = False  # has no subject-level data, so it may go to a remote store


@dataclass(frozen=True)
class ModelRecord:
    """The content of an MLflow logged model."""

    path: str  # relative to the study directory, and to its run's artifacts
    name: str
    params: Mapping[str, str]
    content: MlflowModelSpec | Path  # a path is a directory in MLflow's model format
    is_aggregate: bool = False


@dataclass(frozen=True)
class View:
    """A saved state of MLflow's runs page. Its repr is hashed into `views.MENU_TAGS`."""

    key: str
    state: Mapping[str, object]

    @property
    def tags(self) -> dict[str, str]:
        """The experiment tag that stores this view."""
        return {f"mlflow.sharedViewState.{self.key}": json.dumps(self.state, separators=(",", ":"))}

    def get_route(self, experiment_id: str) -> str:
        """Return the URL fragment. Without `workflowType`, the UI opens its GenAI pages."""
        query = f"workflowType=machine_learning&viewStateShareKey={self.key}"
        if "compareRunCharts" in self.state:
            query += "&compareRunsMode=CHART"
        return f"#/experiments/{experiment_id}/runs?{query}"


@dataclass(frozen=True)
class RunRecord:
    """The content of an MLflow run."""

    key: str  # unique among its siblings, which makes logging idempotent
    name: str
    tags: Mapping[str, str]
    params: Mapping[str, str]
    metrics: Mapping[str, float]
    artifacts: tuple[Artifact, ...] = ()
    private_tags: Mapping[str, str] = field(default_factory=dict)  # withheld with subject data
    models: tuple[ModelRecord, ...] = ()
    views: tuple[View, ...] = ()  # the description links to each by its key
    start_time: int | None = None  # in milliseconds; defaults to the time of logging


@dataclass(frozen=True)
class StudyRuns:
    experiment: str
    share_subjects: bool
    parent: RunRecord
    children: tuple[RunRecord, ...]


def format_values(values: Row) -> dict[str, str]:
    """Return the non-missing values as text. An integer that pandas stores as 8.0 becomes "8"."""
    return {
        name: f"{value:.15g}" if isinstance(value, float) else str(value)
        for name, value in values.items()
        if pd.notna(value)
    }


def mark_synthetic(name: str, synthetic: bool) -> str:
    """Return `name`, marked if `synthetic`. The mark is a suffix, since the UI truncates names."""
    return f"{name} [synthetic]" if synthetic and not name.startswith("synthetic") else name


def make_key_slugs(names: Iterable[str]) -> dict[str, str]:
    """Map user-defined names to slugs that are valid in MLflow keys.

    Some databases ignore case, so slugs that are equal without it get their position as a suffix.
    """
    slugs = {name: "_".join(map(slugify, name.split("_")))[:80] for name in names}
    counts = Counter(slug.lower() for slug in slugs.values())
    return {
        name: slug if counts[slug.lower()] == 1 else f"{slug}.{number}"
        for number, (name, slug) in enumerate(slugs.items(), 1)
    }


def get_store_uri() -> str:
    """Return MLFLOW_TRACKING_URI, which `mlflow.set_tracking_uri` also sets, or the default."""
    return os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_STORE_URI


def is_local_uri(uri: str) -> bool:
    parts = urlsplit(uri)
    return parts.scheme in ("", "file") and not parts.netloc and uri != "databricks"


def is_server_uri(uri: str) -> bool:
    """Return whether the store is a tracking server, which has its own UI."""
    return uri.lower().startswith(("http:", "https:")) or is_databricks_uri(uri)


def is_databricks_uri(uri: str) -> bool:
    return uri.lower().startswith("databricks")


def redact_secrets(text: str, uri: str) -> str:
    """Return `text` without the secrets in `uri`. A user name alone may be a token, and counts."""
    for match in _SECRET.finditer(uri):
        secret = match[match.lastindex or 0]
        for spelling in (secret, unquote(secret)):
            text = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", "***", text)
    return text
