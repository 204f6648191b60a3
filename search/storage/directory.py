"""A study directory: its manifest, its lock and its stored work units.

A directory belongs to one cohort. Any study of that cohort may run in it and reuse its units.
"""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout
from pydantic import AfterValidator, BaseModel, Field

from embeddings.compilation import compute_source_digest
from search.cohort import Cohort, load_cohort
from search.config.messages import StudyError
from search.config.study import Study, map_table_paths
from search.planning.digests import compute_digest, get_numerics_version
from search.storage import migrations, schema
from search.storage.files import (
    PARTIAL_SUFFIX,
    PRIVATE_DIRECTORY_MODE,
    PRIVATE_FILE_MODE,
    write_file,
)
from search.storage.transaction import UNITS_DIRECTORY, Transaction
from trials.targets import TARGET_TYPES

MANIFEST_FILE, COHORT_DIGESTS_FILE, LOCK_FILE = "manifest.json", "data.json", ".lock"
_LEADING_TRIAL_COLUMNS = ["host", "seconds", "units", "family", "split"]
_TRIAL_FILE_PATTERN = "[0-9a-f]" * 16 + ".npz"
UNKNOWN_CHANGES = ("its settings",)

type StoredArrays = Sequence[np.ndarray]  # matrices; a trial's units agree in count and dtypes


def _check_target_type(target_type: str) -> str:
    if target_type not in TARGET_TYPES:
        raise ValueError(f"target_type={target_type!r} is not one of {list(TARGET_TYPES)}.")
    return target_type


TargetType = Annotated[str, AfterValidator(_check_target_type)]


class SearchRecord(BaseModel, frozen=True):
    """The manifest's entry for one task and one feature set."""

    task: str
    features: str
    target_type: TargetType
    classes: tuple[str, ...]  # empty except in classification; the last of two is positive
    subjects_by_class: tuple[int, ...]  # counted by each subject's first label
    n_rows: int
    n_features: int
    n_candidates: int  # eligible for selection
    outer: str | int
    inner: str | int
    model: str  # the final model's directory, relative to the study directory
    site: str | None = None  # the site column, if sites are held out or predict the label
    parts: tuple[str, ...] = ()  # the components of a combined feature set

    @property
    def metric(self) -> str:
        return TARGET_TYPES[self.target_type].metric


class Revision(BaseModel, frozen=True):
    """A finished result that a later run replaced."""

    folder: str  # the archived copy, relative to the study directory
    changed: tuple[str, ...]  # the study's changed sections; empty if only the code changed


class Manifest(BaseModel, frozen=True):
    """The content of `manifest.json`: what a study directory holds, and what produced it."""

    format_version: int = schema.FORMAT_VERSION
    name: str
    identity: str  # a digest of the data and the settings
    data_hash: str
    study: dict[str, Any]  # study.yaml as it was written; the user may have edited the file since
    versions: dict[str, str]
    # Digests of the code that computes the units, and of the code that turns them into tables.
    # Each is empty in the formats that did not record it.
    numerics: str = ""
    analysis: str = Field(default_factory=lambda: compute_source_digest("search.analysis"))
    primary_method: str = "ensemble"  # the method whose nested estimate is the study's result
    revisions: tuple[Revision, ...] = ()
    synthetic: bool
    has_ids: bool
    input_headers: tuple[str, ...] = ()  # the input tables' column headers; empty before format 3
    searches: tuple[SearchRecord, ...]
    notices: tuple[str, ...]  # none identifies a subject
    tables: tuple[str, ...] | None = None  # the non-empty result tables; None before format 3
    finished: bool = False

    @property
    def target_type(self) -> str:
        return self.searches[0].target_type

    @property
    def result_key(self) -> str:
        """A key that two directories share only if their results are equal."""
        return "-".join(filter(None, (self.identity, self.numerics, self.analysis)))

    def resolve_study(self, directory: Path) -> Study:
        """Return the stored study, with absolute paths to the tables in `directory`."""
        return map_table_paths(Study(**self.study), lambda path: directory.resolve() / path)

    def stage(self, transaction: Transaction) -> None:
        """Stage `manifest.json`. Call this last, because it declares the other files complete."""
        write_file(transaction.stage(MANIFEST_FILE, derived=True), schema.dump_record(self))

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Return the manifest of `directory`. Raise StudyError if it is missing or damaged."""
        if manifest := cls.read_if_valid(directory):
            return manifest
        if (path := directory / MANIFEST_FILE).exists():
            raise StudyError(f"{path} is damaged. Run the study again to repair it.")
        raise StudyError(f"{directory} is not a study directory: it has no {MANIFEST_FILE}.")

    @classmethod
    def read_if_valid(cls, directory: Path) -> Self | None:
        """Return the manifest, or None if it is missing or damaged. A later format raises."""
        try:
            document = migrations.read_document(directory / MANIFEST_FILE)
            document = migrations.upgrade_manifest(document)
            return cls.model_validate(schema.to_field_names(cls, document))
        except StudyError:
            raise
        except OSError, ValueError, TypeError, KeyError:
            return None


class UnitStore:
    """The results of work units by key, stored as one file for each finished trial.

    A file is named by its hash. One that does not match is deleted, so its units are recomputed.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.results: dict[str, StoredArrays] = {}
        self._trial_rows: list[dict[str, object]] = []
        for path in sorted(directory.glob(_TRIAL_FILE_PATTERN)):
            content = path.read_bytes()
            if path.name == _compute_file_name(content):
                self._register_trial(*_parse_trial(content))
            else:
                path.unlink()

    def add_trial(self, results: Mapping[str, StoredArrays], metadata: dict[str, object]) -> None:
        """Store one trial's `results`. `metadata` is its row in `build_trials_table`."""
        arrays = {
            schema.UNIT_KEYS: np.array(list(results), dtype="S"),
            schema.UNIT_METADATA: np.array(json.dumps(metadata)),
        }
        for index, matrices in enumerate(zip(*results.values(), strict=True)):
            shapes = [matrix.shape for matrix in matrices]
            values = [matrix.ravel() for matrix in matrices]
            arrays[schema.UNIT_SHAPES.format(index)] = np.array(shapes)
            arrays[schema.UNIT_VALUES.format(index)] = np.concatenate(values)
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        write_file(self._directory / _compute_file_name(buffer.getvalue()), buffer.getvalue())
        self._register_trial(results, metadata)

    def build_trials_table(self) -> pd.DataFrame:
        """Return the content of `trials.csv`: one row for each stored trial."""
        table, leading = pd.DataFrame(self._trial_rows), _LEADING_TRIAL_COLUMNS
        table = table.reindex(columns=[*leading, *sorted(set(table) - set(leading))])
        return table.sort_values(leading, ignore_index=True)

    def _register_trial(self, results: Mapping[str, StoredArrays], row: dict[str, object]) -> None:
        self.results.update(results)
        self._trial_rows.append(row)


def _compute_file_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:16]}.npz"


def _parse_trial(content: bytes) -> tuple[Mapping[str, StoredArrays], dict[str, object]]:
    with np.load(io.BytesIO(content)) as archive:
        matrices: list[list[np.ndarray]] = []
        while (shapes_key := schema.UNIT_SHAPES.format(len(matrices))) in archive:
            shapes, values = archive[shapes_key], archive[schema.UNIT_VALUES.format(len(matrices))]
            flat_matrices = np.split(values, np.cumsum(shapes.prod(axis=1))[:-1])
            matrices.append(list(map(np.reshape, flat_matrices, shapes, strict=True)))
        keys = [key.decode() for key in archive[schema.UNIT_KEYS]]
        results = dict(zip(keys, zip(*matrices, strict=True), strict=True))
        return results, json.loads(str(archive[schema.UNIT_METADATA]))


class CohortDigests(BaseModel):
    """Digests of a cohort. Each column has its own, because feature sets read different ones."""

    rows: str
    columns: dict[str, str]

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> Self:
        columns = {name: _compute_column_digest(values) for name, values in cohort.table.items()}
        return cls(rows=compute_digest([cohort.ids, cohort.labels]), columns=columns)

    def describe_difference(self, other: CohortDigests) -> str | None:
        """Return the first difference in the rows or in a shared column, or None."""
        if self.rows != other.rows:
            return "its rows or labels differ"
        for name, digest in self.columns.items():
            if other.columns.get(name, digest) != digest:
                return f"its column {name} differs"
        return None


def _compute_column_digest(values: pd.Series) -> str:
    # Numbers are hashed as numbers even where their role, such as `site`, made them text.
    if not pd.api.types.is_float_dtype(values):
        with suppress(ValueError):
            values = values.astype(float)
    return compute_digest(pd.util.hash_array(values.to_numpy(), categorize=False))


@contextmanager
def claim_directory(directory: Path, cohort: Cohort) -> Iterator[UnitStore]:
    """Lock `directory` for one run on `cohort`, and yield the units of the current numerics."""
    lock = FileLock(directory / LOCK_FILE, mode=PRIVATE_FILE_MODE)
    digests = CohortDigests.from_cohort(cohort)
    try:
        if _check_stored_cohort(directory, digests) is None:
            directory.mkdir(parents=True, exist_ok=True)
            with suppress(PermissionError):  # another user owns it, and chose its permissions
                directory.chmod(PRIVATE_DIRECTORY_MODE)
        lock.acquire(blocking=False)
    except Timeout:
        raise StudyError(f"Another run is using {directory}. Wait for it, or give --out.") from None
    except OSError as error:
        raise StudyError(f"Cannot write to {directory}: {error.strerror}. Give --out.") from None
    try:
        # Check again: another run may have finished before the lock was acquired.
        if stored := _check_stored_cohort(directory, digests):
            digests.columns |= stored.columns
        write_file(directory / UNITS_DIRECTORY / COHORT_DIGESTS_FILE, schema.dump_record(digests))
        current_units = directory / UNITS_DIRECTORY / get_numerics_version()
        _delete_outdated_units(current_units)
        yield UnitStore(current_units)
    finally:
        lock.release()


def _delete_outdated_units(current_units: Path) -> None:
    """Delete incomplete trial files, and those of other numerics. Any other file is kept."""
    root = current_units.parent
    for path in list(root.rglob(f".{_TRIAL_FILE_PATTERN}{PARTIAL_SUFFIX}")):
        path.unlink()
    for units_directory in set(root.glob("*/")) - {current_units}:
        for path in list(units_directory.glob(_TRIAL_FILE_PATTERN)):
            path.unlink()
        with suppress(OSError):  # the directory is not empty
            units_directory.rmdir()


def _check_stored_cohort(directory: Path, expected: CohortDigests) -> CohortDigests | None:
    """Return the stored digests, or None for a new directory. Raise if it holds anything else."""
    manifest = Manifest.read_if_valid(directory)  # raises for a later format
    try:
        document = json.loads((directory / UNITS_DIRECTORY / COHORT_DIGESTS_FILE).read_bytes())
        stored = CohortDigests.model_validate(schema.to_field_names(CohortDigests, document))
    except OSError, ValueError:
        if manifest is None:
            if any(
                path.name != UNITS_DIRECTORY or any(path.rglob("[!.]*.*"))
                for path in directory.glob("[!.]*")
            ):
                raise StudyError(
                    f"{directory} holds other files. Give a new or empty directory with --out."
                ) from None
            return None
        study = manifest.resolve_study(directory)  # format 1 stored the tables but no digests
        stored = CohortDigests.from_cohort(load_cohort(study.data, study.tasks, study.positive))
    if difference := stored.describe_difference(expected):
        raise StudyError(
            f"{directory} holds a study of other data ({difference}), and is left unchanged. "
            "Give another directory with --out."
        )
    return stored


def describe_revision(revision: Revision) -> str:
    """Return the notice that discloses a replaced result."""
    location = f"The earlier result is kept in {revision.folder}."
    if not revision.changed:
        cause = "The study was computed again after an upgrade, once a result had been seen."
    elif revision.changed == UNKNOWN_CHANGES:
        cause = "A manifest was damaged, so the study may have changed after a result was seen."
    else:
        cause = (
            f"The study was changed after a result had been seen ({', '.join(revision.changed)}). "
            "If that result prompted the change, the estimates are optimistic: report that."
        )
    return f"{cause} {location}"
