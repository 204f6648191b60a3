"""The `Study` schema, with its evaluation, report and tracking sections, and its YAML form."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator
from ruamel.yaml import YAML, SafeConstructor, ScalarNode, YAMLError

from search.config.data import DataConfig
from search.config.messages import StudyError
from search.config.options import Cell, ConfigSection, suggest_name
from search.config.space import SpaceConfig

STUDY_SUFFIXES = (".yaml", ".yml")
UNCONFIRMED_SECTION = "unconfirmed"  # written by `neurofold init`
MAX_BYTES = 2**20
MAX_VALUES = 100_000
Threshold = Literal["zero", "otsu"]


def _build_folds_validator(*names: str) -> BeforeValidator:
    """Accept a fold count or one of `names`, with one error instead of one per union member."""

    def check_folds(value: Any) -> Any:
        if value in names or (type(value) is int and 2 <= value <= 1000):
            return value
        raise ValueError(
            f"{value!r} is neither 2 to 1000 folds nor a scheme. {suggest_name(value, names)}"
        )

    return BeforeValidator(check_folds)


class ScopeConfig(ConfigSection):
    tasks: list[list[Cell]] | None = Field(None, description="Only these tasks. Default: all.")
    features: list[str] | None = Field(None, description="Only these feature sets. Default: all.")


class LearningCurveConfig(ScopeConfig):
    shares: list[Annotated[float, Field(gt=0, le=1)]] = Field(
        [0.5, 0.8],
        min_length=1,
        max_length=20,
        description="Rerun the outer folds with these fractions of each class's training subjects.",
    )


class PaperProtocolConfig(ScopeConfig):
    """The shortcuts of a published protocol. Its rows are optimistic, and marked so."""

    scores: Literal["selection", "repeats"] = Field(
        "selection",
        description="`selection` embeds all subjects at once and reports the cross-validated "
        "scores that chose the settings and threshold. `repeats` reports train/test repeats.",
    )
    split_by: Literal["subject", "row"] = Field(
        "subject", description="`row` lets one subject's visits fall on both sides of a split."
    )
    complete_rows: bool = Field(False, description="Drop rows with a missing value.")
    balanced: bool = Field(False, description="Weight the classes equally.")
    dimensions: int | None = Field(None, ge=1, description="Fix d instead of searching it.")
    threshold: Threshold = Field("zero", description="As `evaluation.threshold`.")


class ReferenceConfig(ConfigSection):
    features: str | None = Field(None, description="Its feature set. Default: the first.")
    method: str = Field("ensemble", description="Its method, such as `lle+lda`.")


class EvaluationConfig(ConfigSection):
    outer: Annotated[
        Literal["auto", "loo", "site"] | int, _build_folds_validator("auto", "loo", "site")
    ] = Field(
        "auto",
        description="`loo` leaves one subject out, `site` one site, and a number gives "
        "stratified folds. `auto` is `loo` up to 500 subjects, then 10 folds.",
    )
    inner: Annotated[Literal["auto", "loo"] | int, _build_folds_validator("auto", "loo")] = Field(
        "auto",
        description="The folds that choose a candidate: `loo`, a number, or `auto` as above.",
    )
    new_sites: Literal["controls", "all", "as_is"] | None = Field(
        None,
        description="With `outer: site` and `data.harmonize`, how a held-out site's shift is "
        "found: from its `controls`, from `all` of its scans, or not at all (`as_is`).",
    )
    repeats: int = Field(
        10, ge=0, le=1000, description="Stratified train/test splits, each with its own search."
    )
    test_size: float = Field(
        0.2,
        gt=0,
        description="What a repeat tests: a fraction of subjects, or a count for each class "
        "(for regression, in total).",
    )
    refit: Literal["classifier", "all"] = Field(
        "classifier",
        description="What each inner fold refits. With `classifier`, steps that use no labels "
        "are fitted once for each outer fold. Held-out subjects touch nothing either way.",
    )
    threshold: Threshold = Field(
        "zero",
        description="The decision threshold for two classes: a score of 0, or Otsu's threshold of "
        "the training subjects' inner scores. Multiclass and regression tasks have none.",
    )
    baseline: bool = Field(
        True,
        description="If the space lacks `none`, still evaluate it for comparison. It cannot win.",
    )
    margin: float = Field(
        0.02,
        gt=0,
        lt=1,
        description="The smallest gain in AUC (or R²) that would be useful. An interval that rules "
        "it out gives the verdict `no useful gain`.",
    )
    model: Literal["ensemble", "search"] = Field(
        "ensemble",
        description="What is saved as the final model: the ensemble, or the best candidate. A "
        "combined feature set always saves its ensemble.",
    )
    permutations: int = Field(
        0,
        ge=0,
        le=10_000,
        description="Run the nested search this many more times with labels shuffled between "
        "subjects. At least 19; this test then replaces the quick one.",
    )
    importance: bool | None = Field(
        None,
        description="Measure which features the ensemble relies on. Default: up to 1,000 features.",
    )
    learning_curve: LearningCurveConfig | None = Field(
        None, description="Test with fewer subjects."
    )
    reference: ReferenceConfig = Field(
        ReferenceConfig(), description="The method that other feature sets are compared with."
    )
    paper: PaperProtocolConfig | None = Field(
        None, description="Also run an optimistic published protocol, to measure its optimism."
    )

    @field_validator("permutations")
    @classmethod
    def _check_permutations(cls, count: int) -> int:
        if 0 < count < 19:
            raise ValueError(f"{count} permutations cannot reach p = 0.05. Use 19 or more")
        return count

    @model_validator(mode="after")
    def _check_test_size(self) -> EvaluationConfig:
        if self.test_size > 1 and self.test_size % 1:
            raise ValueError(f"test_size {self.test_size} is neither a fraction nor an integer")
        return self


class TrackingConfig(ConfigSection):
    experiment: str = Field(
        "neurofold", min_length=1, max_length=200, description="The MLflow experiment."
    )
    share_subjects: bool = Field(
        False,
        description="Let a remote MLflow server receive subject-level data: predictions, "
        "the report and models. A store on this machine always gets them.",
    )


class ReportConfig(ConfigSection):
    """Presentation options. Changing them reruns no trial and does not change the study."""

    class_names: dict[Cell, Annotated[Cell, Field(min_length=1, max_length=100)]] = Field(
        {}, description="What the report calls classes, as in `{1: autism, 2: control}`."
    )
    prevalence: list[Annotated[float, Field(gt=0, lt=1)]] = Field(
        [],
        max_length=6,
        description="How common the positive class of two is where the model would be used: one "
        "fraction or several, for predictive values and net benefit. Default: as in the cohort.",
    )

    @field_validator("prevalence", mode="before")
    @classmethod
    def _coerce_to_list(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]


class Study(ConfigSection):
    """The configuration of a study: what to read, what to search and how to evaluate it.

    Sections may be given as dictionaries. docs/study-file.md describes every option.

    Parameters
    ----------
    name : str, optional
        Name of the study directory, the report and the MLflow run.
    data : dict
        The tables and the roles of their columns. `tables` and `label` are required.
    tasks : list of list of str, optional
        The classes of each task; of two, the last is positive. Default: one task of all classes.
    positive : str, optional
        The positive class of a binary task.
    space, evaluation, report, tracking : dict, optional
        The search space, the cross-validation, and the options of the report and of MLflow.
    seed : int, default=0
        Seed of all random choices.

    Raises
    ------
    StudyError
        If an option is unknown or invalid.

    Examples
    --------
    >>> from search import Study
    >>> study = Study(data={"tables": ["cohort.csv"], "label": "dx"}, evaluation={"outer": 5})
    >>> study.data.label, study.evaluation.outer
    ('dx', 5)
    """

    name: str | None = Field(
        None,
        min_length=1,
        max_length=200,
        description="Names the directory, the report and the MLflow run. Default: the file's "
        "name, or its directory's if the file is `study.yaml`.",
    )
    data: DataConfig = Field(description="The tables, and what their columns mean.")
    tasks: list[list[Cell]] | None = Field(
        None,
        min_length=1,
        max_length=200,
        description="The classes to distinguish; of two, the last is positive. Default: one task "
        "of all classes.",
    )
    positive: Cell | None = Field(
        None, description="The positive class of two, if no task or well-known name implies it."
    )
    space: SpaceConfig = Field(SpaceConfig(), description="What is searched.")
    evaluation: EvaluationConfig = Field(
        EvaluationConfig(), description="How the search is tested."
    )
    report: ReportConfig = Field(ReportConfig(), description="How the results are shown.")
    tracking: TrackingConfig = Field(TrackingConfig(), description="What MLflow receives.")
    seed: int = Field(0, ge=0, lt=2**63, description="The seed of all random choices.")

    def __init__(self, /, **sections: Any) -> None:
        try:
            super().__init__(**sections)
        except ValidationError as error:
            raise StudyError(format_validation_error(error)) from None


def format_validation_error(error: ValidationError, *prefix: str) -> str:
    """Return the most specific error message, with its dotted option path after `prefix`."""
    details = error.errors()
    most_specific = max(details, key=lambda item: (item["type"] == "value_error", len(item["loc"])))
    # Pydantic also names the union member that it tried, as in "list[str]".
    steps = [str(step) for step in most_specific["loc"] if "[" not in str(step)]
    option_path = ".".join([*prefix, *steps]) or "study"
    if most_specific["type"] == "missing":
        return f"{option_path} is required."
    if most_specific["type"] == "value_error":
        message = most_specific["msg"].removeprefix("Value error, ")
    else:
        text, received = most_specific["msg"], str(most_specific["input"])[:80]
        message = f"{text[0].lower()}{text[1:]}, not {received!r}"
    return f"{option_path}: {message}{'' if message.endswith(('.', '?')) else '.'}"


class _Constructor(SafeConstructor):
    def construct_int_or_code(self, node: ScalarNode) -> int | str:
        """Keep a code such as 007 or 12_3 as a string: it names a class or a scan."""
        is_code = "_" in node.value or (len(node.value) > 1 and node.value.startswith("0"))
        return node.value if is_code else self.construct_yaml_int(node)


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_int_or_code)


def read_study(path: Path, overrides: dict[str, Any] | None = None) -> Study:
    """Read a study file, resolving table paths relative to it.

    `overrides` replaces single options by dotted name, as in {"data.label": "DX"}.
    """
    sections = _load_yaml(path)
    if sections.pop(UNCONFIRMED_SECTION, None):
        raise StudyError(
            f"{path} has assumed values, which its `{UNCONFIRMED_SECTION}` section lists. Correct "
            "those that are wrong, then delete that section."
        )
    sections.setdefault("name", path.resolve().parent.name if path.stem == "study" else path.stem)
    study = build_study(sections, overrides or {})
    return map_table_paths(study, lambda table: path.resolve().parent / expand_home(table))


def expand_home(path: Path) -> Path:
    """Expand a leading `~` or `~user`, and keep a file name such as `~scans.csv`."""
    try:
        return path.expanduser()
    except RuntimeError:
        return path


def build_study(sections: dict[str, Any], overrides: dict[str, Any]) -> Study:
    for dotted, value in overrides.items():
        section, _, option = dotted.rpartition(".")
        if not section:
            sections[option] = value
        elif isinstance(sections.get(section) or {}, dict):
            sections[section] = (sections.get(section) or {}) | {option: value}
    return Study(**{str(name): value for name, value in sections.items() if value is not None})


def map_table_paths(study: Study, transform: Callable[[Path], Path]) -> Study:
    tables = tuple(
        table if table.path is None else table.model_copy(update={"path": transform(table.path)})
        for table in study.data.tables
    )
    return study.model_copy(update={"data": study.data.model_copy(update={"tables": tables})})


def dump_study(study: Study) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 100
    yaml.dump(study.model_dump(mode="json", exclude_none=True), text)
    return text.getvalue()


def _load_yaml(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise StudyError(f"{path} is over {MAX_BYTES // 2**20} MB. Use patterns, not lists.")
    try:
        # YAML 1.2, in which `no` is text, 1e-3 is a number and a repeated key is an error.
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _Constructor
        sections = yaml.load(path.read_bytes())
    except OSError as error:
        raise StudyError(f"Cannot read the study file {path}: {error.strerror}.") from None
    except (YAMLError, RecursionError, TypeError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f", line {mark.line + 1}" if mark else ""
        problem = str(getattr(error, "problem", None) or error).splitlines()[0]
        raise StudyError(
            f"{path}{location} is not valid YAML: {problem}. Save it as UTF-8, indent with spaces, "
            'and quote patterns such as "*Hippocampus".'
        ) from None
    if not isinstance(sections, dict):
        raise StudyError(f"{path} is not a study file: it needs a `data:` section.")
    _check_alias_expansion(path, sections)
    return sections


def _check_alias_expansion(path: Path, sections: dict[str, Any]) -> None:
    """Limit the expanded size: a few lines of YAML aliases can encode billions of values."""
    pending: list[Any] = [sections]
    n_values = 0
    while pending:
        node = pending.pop()
        if isinstance(node, dict | list):
            pending.extend(node.values() if isinstance(node, dict) else node)
            n_values += len(node)
        if n_values > MAX_VALUES:
            raise StudyError(f"{path} expands to over {MAX_VALUES:,} values. Use fewer aliases.")
