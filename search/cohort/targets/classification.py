"""Classification labels: the classes, the tasks that compare them, and the positive class."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from search.cohort.columns import (
    BoolArray,
    TextArray,
    is_number,
    map_distinct,
    normalize_value,
    resolve_spelling,
)
from search.cohort.joined_table import evaluate_condition
from search.cohort.joins.rows import IdentifiedRows
from search.cohort.model import MIN_SUBJECTS, Cohort, Task
from search.cohort.names.regions import normalize_name
from search.cohort.validation.association import (
    LabelContrast,
    build_class_contrasts,
)
from search.cohort.validation.leakage import Leakage, find_class_leakage
from search.config.data import Condition, DataConfig
from search.config.messages import StudyError, Suggestion
from search.config.options import suggest_name
from trials.targets import ClassificationTarget

MAX_CLASSES = 30  # per task
_MAX_LABEL_VALUES = 200  # with more distinct values, only the derived classes exist
_CONTROL_NAMES = frozenset(
    {"cn", "nc", "hc", "nl", "cu", "td", "tdc", "con", "ctl", "ctr", "ctrl", "control", "controls"}
    | {"healthy", "healthycontrol", "healthycontrols", "normal", "normalcontrol", "nondemented"}
    | {"cognitivelynormal", "unimpaired"}
)
_BINARY_ORDERS = ({"0": 0, "1": 1}, {"false": 0, "true": 1})


class ClassificationLabels:
    """The `LabelHandler` for classification. Derived classes are those in `data.classes`."""

    def read_labels(self, rows: IdentifiedRows, label: str) -> TextArray:
        return rows.labels

    def find_classes(self, labels: TextArray, data: DataConfig) -> dict[str, BoolArray]:
        shadowed = set(map(normalize_value, data.classes))
        values = {value for value in set(labels) - {""} if normalize_value(value) not in shadowed}
        names = sorted(values, key=_get_sort_key) if len(values) <= _MAX_LABEL_VALUES else []
        classes = {name: labels == name for name in names}
        for name, rule in data.classes.items():
            mask = evaluate_condition(rule, labels, lambda: map_distinct(_to_float, labels, float))
            classes[name] = mask & (labels != "")
        return classes

    def build_contrasts(
        self,
        rows: IdentifiedRows,
        classes: Mapping[str, BoolArray],
        data: DataConfig,
        tasks: Sequence[Sequence[str]] | None,
    ) -> list[LabelContrast]:
        default = [*data.classes, *set(_find_uncovered_labels(rows.labels, classes, data.classes))]
        contrasts = []
        for task in tasks or [default]:
            names = {resolve_spelling(str(name), classes) for name in task[: MAX_CLASSES + 1]}
            if 2 <= len(names) <= MAX_CLASSES and classes.keys() >= names:
                masks = [classes[name] for name in sorted(names)]
                contrasts += build_class_contrasts(rows.subjects, masks)
        return contrasts

    def build_tasks(
        self, cohort: Cohort, tasks: Sequence[Sequence[str]] | None, positive: str | None
    ) -> list[tuple[Task, list[LabelContrast]]]:
        listed = [[_find_class(cohort, name, "`tasks`") for name in task] for task in tasks or ()]
        class_lists = listed or [_list_default_classes(cohort)]
        for classes in class_lists:
            _check_classes(cohort, classes)
        if positive is not None:
            positive = _find_class(cohort, positive, "`positive` (--positive)")
            used = dict.fromkeys(name for classes in class_lists for name in classes)
            if positive not in used:
                raise StudyError(
                    f"The positive class {positive!r} is in no task. Choose `positive` "
                    f"(--positive) from: {', '.join(used)}."
                )
            class_lists = [sorted(classes, key=positive.__eq__) for classes in class_lists]
        elif not listed:
            class_lists = [_sort_controls_first(cohort, class_lists[0])]
        if len(set(map(tuple, class_lists))) < len(class_lists):
            raise StudyError("`tasks` lists the same task twice. Delete one.")
        return [_build_task(cohort, tuple(classes)) for classes in class_lists]

    def find_leakage(
        self, table: pd.DataFrame, tested: BoolArray, task: Task, contrasts: list[LabelContrast]
    ) -> Leakage | None:
        n_tests = int(tested.sum()) * len(contrasts)
        for contrast in contrasts if n_tests else ():
            if leakage := find_class_leakage(
                table, tested, contrast.rows, contrast.positive, n_tests
            ):
                return leakage
        return None


def decode_class_names(
    data: DataConfig, tasks: Sequence[Sequence[str]] | None, codes: Mapping[str, str]
) -> tuple[DataConfig, Sequence[Sequence[str]] | None]:
    """Return `data` and `tasks` with a table's class `codes` replaced by the dialect's names."""

    def decode_values(values: Sequence[str]) -> tuple[str, ...]:
        return tuple(codes.get(str(value), value) for value in values)

    def decode_rule(rule: Condition) -> Condition:
        lists = {"values": rule.values, "other_than": rule.other_than}
        decoded = {option: decode_values(values) for option, values in lists.items() if values}
        return rule.model_copy(update=decoded)

    where = {
        name: decode_rule(rule) if name.casefold() == data.label.casefold() else rule
        for name, rule in data.where.items()
    }
    classes = {name: decode_rule(rule) for name, rule in data.classes.items()}
    data = data.model_copy(update={"where": where, "classes": classes})
    return data, tasks and list(map(decode_values, tasks))


def _to_float(label: str) -> float:
    if label and not is_number(normalize_value(label)):
        raise StudyError(
            f"A range in `classes` needs a numeric label, but it has the value {label!r}. "
            "Correct it, or list it under `missing` (--missing)."
        )
    return float(normalize_value(label) or "nan")


def _get_sort_key(label: str) -> tuple[float, str]:
    key = normalize_value(label)
    return float(key) if is_number(key) else np.inf, label.casefold()


def _find_uncovered_labels(
    labels: TextArray, classes: Mapping[str, BoolArray], derived: Mapping[str, Condition]
) -> TextArray:
    """Return the labels of the rows that are in no derived class; these form their own classes."""
    # Values between several ranges are omitted on purpose.
    if len(derived) > 1 and any(rule.is_range for rule in derived.values()):
        return labels[:0]
    masks = [np.zeros(len(labels), bool), *(classes[name] for name in derived)]
    return labels[~np.any(masks, axis=0)]


def _find_class(cohort: Cohort, name: object, option: str) -> str:
    resolved = resolve_spelling(cohort.label_codes.get(str(name), str(name)), cohort.classes)
    if resolved in cohort.classes:
        return resolved
    if not cohort.classes:
        raise _build_too_many_classes_error(cohort)
    message = (
        f"{option} names the class {resolved!r}, but no selected row has it as its "
        f"{cohort.data.label!r}. {suggest_name(resolved, cohort.classes)}"
    )
    raise StudyError(" ".join([message, *cohort.label_notices]))


def _build_too_many_classes_error(cohort: Cohort) -> StudyError:
    values = sorted(set(cohort.labels))
    prefix = f"The label {cohort.data.label!r} has {len(values):,} distinct values"
    if not all(map(is_number, values)):
        return StudyError(
            f"{prefix}, such as {values[0]!r}, too many for classification. Name another `label` "
            "(--label), or select classes with `classes` and `tasks`."
        )
    median = np.median([float(normalize_value(label)) for label in cohort.labels])
    return StudyError(
        f"{prefix}, too many for classification.",
        t"Use regression with {Suggestion('continuous', True)}, or threshold it in a study file: "
        t"classes: {{low: {{max: {median:g}}}, high: {{above: {median:g}}}}}.",
    )


def _list_default_classes(cohort: Cohort) -> list[str]:
    """Return the derived classes, and the label values that none of them covers."""
    uncovered = _find_uncovered_labels(cohort.labels, cohort.classes, cohort.data.classes)
    values = set(uncovered)
    looks_continuous = len(values) > len(uncovered) / MIN_SUBJECTS and all(map(is_number, values))
    if len(values) > MAX_CLASSES or (len(values) > 6 and looks_continuous):
        raise _build_too_many_classes_error(cohort)
    return [name for name in cohort.classes if name in values or name in cohort.data.classes]


def _check_classes(cohort: Cohort, classes: Sequence[str]) -> None:
    if len(set(classes)) < 2:
        message = (
            f"The task has only one class: {', '.join(set(classes)) or 'none'}. Check "
            "`label` (--label), `where` and `tasks`."
        )
        raise StudyError(" ".join([message, *cohort.label_notices]))
    for first, second in combinations(classes, 2):
        if n_shared := (cohort.classes[first] & cohort.classes[second]).sum():
            raise StudyError(
                f"The classes {first!r} and {second!r} overlap in {n_shared} rows. List disjoint "
                "classes under `tasks`, or change `classes`."
            )
    for name in classes:
        if (n_groups := len(set(cohort.groups[cohort.classes[name]]))) < MIN_SUBJECTS:
            raise StudyError(
                f"Too few subjects: the class {name!r} has {n_groups}, and each class needs at "
                f"least {MIN_SUBJECTS} unrelated ones. If it is a typo or a missing-value code, "
                "correct it or list it under `missing` (--missing); otherwise omit it with `tasks` "
                "or merge it with `classes`."
            )


def _sort_controls_first(cohort: Cohort, classes: list[str]) -> list[str]:
    for order in _BINARY_ORDERS:
        if {normalize_value(name) for name in classes} == order.keys():
            return sorted(classes, key=lambda name: order[normalize_value(name)])
    controls = {name for name in classes if normalize_name(name) in _CONTROL_NAMES}
    # With a derived class above 0, as for CDR, the class "0" is the control group.
    if "0" in classes and any(rule.above == 0 for rule in cohort.data.classes.values()):
        controls.add("0")
    if len(classes) == 2 and len(controls) != 1:
        first, second = (Suggestion("positive", name) for name in classes)
        raise StudyError(
            f"Which of {classes[0]!r} and {classes[1]!r} is the positive class, the one to detect?",
            t"Set {first} or {second}.",
        )
    return sorted(classes, key=lambda name: name not in controls)


def _build_task(cohort: Cohort, classes: tuple[str, ...]) -> tuple[Task, list[LabelContrast]]:
    masks = np.array([cohort.classes[name] for name in classes])
    rows = np.flatnonzero(masks.any(axis=0))
    target = ClassificationTarget(masks.argmax(axis=0)[rows], len(classes))
    task = Task(" vs ".join(classes), classes, rows, target, ())
    return task, build_class_contrasts(cohort.subjects, list(masks))
