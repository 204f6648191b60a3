"""The files and final models of a study directory, as MLflow artifacts and logged models.

Only those marked `is_aggregate` go to a remote store without `tracking.share_subjects`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from search.cohort import MARKER_COLUMNS
from search.cohort.readers.freesurfer import is_freesurfer_id_header
from search.planning.layout import FeatureLayout
from search.storage.directory import MANIFEST_FILE, SearchRecord
from search.storage.files import read_table
from search.storage.models import ARRAYS_FILE, CARD_FILE, COEFFICIENTS_FILE, FinalModel, ModelCard
from search.storage.results import STUDY_FILE, Results, get_table_names
from search.tracking.records import (
    Artifact,
    MlflowModelSpec,
    ModelRecord,
    TrackingError,
    format_values,
    make_key_slugs,
    mark_synthetic,
)
from trials.model_selection.selection import ENSEMBLE

AGGREGATE_TABLES = (
    "results", "repeats", "comparisons", "candidates", "dimensions", "learning_curve",
    "permutations", "importance", "metric_weights", "classes", "weights", "calibration",
    "predictive_values", "net_benefit",
)  # fmt: skip
AGGREGATE_FIGURES = (
    "summary", "roc", "roc_families", "roc_grid", "confusion", "calibration", "dimensions",
    "inner_scores", "learning_curve", "permutations", "importance", "metric_weights",
)  # fmt: skip
_REPORT_FILE, _FIGURE_INDEX_FILE = "report.html", "figures/index.csv"
_KNOWN_MODEL_FILES = (CARD_FILE, ARRAYS_FILE, COEFFICIENTS_FILE)  # others may have subject data
_PINNED_PACKAGES = ("mlflow", "numpy", "scipy", "numba", "scikit-learn", "pandas")
_MAX_MODEL_NAME_LENGTH = 200


class StudyArtifacts:
    """The files of one study directory."""

    def __init__(self, results: Results) -> None:
        self._manifest, self._directory = results.manifest, results.folder.resolve()
        self._figures: list[Artifact] = []
        self._method_figures: dict[tuple[str, ...], list[Artifact]] = {}
        index_path = self._directory / _FIGURE_INDEX_FILE
        for row in read_table(index_path).to_dict("records") if index_path.exists() else ():
            is_aggregate = row["shows_subjects"] is False and row["kind"] in AGGREGATE_FIGURES
            figure = self._resolve_file(row["file"], is_aggregate)
            self._figures.append(figure)
            if row["kind"] in ("roc", "confusion") and figure.name.endswith(".png"):
                key = (row["task"], row["features"], row["method"], row["evaluation"])
                renamed = replace(figure, name=f"{row['kind']}.png")
                self._method_figures.setdefault(key, []).append(renamed)

    def list_study_files(self) -> Iterator[Artifact]:
        is_aggregate = {f"{name}.csv": name in AGGREGATE_TABLES for name in get_table_names()}
        for name in (_REPORT_FILE, STUDY_FILE, MANIFEST_FILE, *is_aggregate):
            if (self._directory / name).exists():
                yield self._resolve_file(name, is_aggregate.get(name, False))
        yield from self._figures

    def get_figures(self, search: SearchRecord, method: str, evaluation: str) -> list[Artifact]:
        return self._method_figures.get((search.task, search.features, method, evaluation), [])

    def build_model_record(self, search: SearchRecord, name: str) -> ModelRecord:
        """Return the search's final model, with every file in its directory."""
        listed = (path.name for path in sorted((self._directory / search.model).glob("[!.]*")))
        files = tuple(
            self._directory / self._resolve_file(f"{search.model}/{file_name}").name
            for file_name in dict.fromkeys([CARD_FILE, ARRAYS_FILE, *listed])
        )
        model = FinalModel.read(files[0].parent)
        name = re.sub(r"""[/:.%"']""", "_", name)[:_MAX_MODEL_NAME_LENGTH]
        only_known_files = all(path.name in _KNOWN_MODEL_FILES for path in files)
        return ModelRecord(
            path=files[0].parent.relative_to(self._directory).as_posix(),
            name=mark_synthetic(name, model.card.synthetic),
            params=format_values(_get_model_params(model.card)),
            content=MlflowModelSpec(
                files=files,
                inputs=_get_signature_inputs(model.card.layout, self._manifest.input_headers),
                outputs=model.card.output_columns,
                params=model.card.default_params,
                requirements=self._list_requirements(model),
                metadata=model.card.model_dump(mode="json", exclude={"layout", "missing"}),
            ),
            is_aggregate=only_known_files and not model.contains_subject_data,
        )

    def _list_requirements(self, model: FinalModel) -> tuple[str, ...]:
        versions = self._manifest.versions
        pinned = {
            package: f"{package}=={versions[package]}"
            for package in _PINNED_PACKAGES
            if re.fullmatch(r"[\w.+]+", versions.get(package, ""))
        }
        excluded = {*pinned, "neurofold"}
        custom = (pin for pin in model.requirements if pin.split("==")[0] not in excluded)
        return (*pinned.values(), *custom)

    def _resolve_file(self, name: str, is_aggregate: bool = False) -> Artifact:
        """Return the file `name`. An untrusted study must not refer outside its directory."""
        path = (self._directory / name).resolve()
        if not (path.is_relative_to(self._directory) and path.is_file()):
            raise TrackingError(
                f"{name} is not a file in {self._directory}. Run the study again to repair it."
            )
        return Artifact(path.relative_to(self._directory).as_posix(), path, is_aggregate)


def _get_model_params(card: ModelCard) -> dict[str, object]:
    """Return a model's parameters. An ensemble has those of its highest-weighted candidate."""
    estimate = f"{card.nested:.3f} ({card.nested_low:.3f} to {card.nested_high:.3f})"
    prefix = "heaviest_" if card.method == ENSEMBLE else ""
    slugs = make_key_slugs(card.weights) if card.method == ENSEMBLE else {}
    candidate = {"embedding": card.family, "classifier": card.classifier, **card.settings}
    return {
        "task": card.task,
        "features": card.features,
        "method": card.method,
        # MLflow would copy metrics to the study's run, mixed with those of its other models.
        f"nested_{card.metric}": estimate,
        **{f"weight.{slug}": round(card.weights[name], 4) for name, slug in slugs.items()},
        **{prefix + name: value for name, value in candidate.items()},
    }


def _get_signature_inputs(layout: FeatureLayout, input_headers: Sequence[str]) -> dict[str, bool]:
    """Return the signature's input columns, each with whether it is required.

    MLflow passes only the signature's columns to the model, matched by exact name. A model with
    columns that the reader renamed therefore lists none, and receives the whole table.
    """
    required = set(layout.columns)
    if not required <= set(input_headers):
        return {}
    # The reader detects a table's dialect from the optional columns, and `new_sites` its controls.
    leading = filter(is_freesurfer_id_header, input_headers[:1])
    trailing = filter(None, [*MARKER_COLUMNS, layout.label, layout.subject])
    return {name: name in required for name in (*leading, *layout.columns, *trailing)}
