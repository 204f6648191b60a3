"""Read the stats files in FreeSurfer's subject directories, and recognize its id headers."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from search.cohort.columns import build_text_column, normalize_text
from search.cohort.names.inference import DIRECTORY_ID_COLUMN
from search.cohort.names.regions import normalize_name, recognize_region
from search.cohort.readers.raw_table import RawTable
from search.config.messages import StudyError

APARC_HEADER = re.compile(
    r"(lh|rh)[._ ](?:aparc[\w. ]*?|BA(?:_exvivo)?(?:\.thresh)?)[._ ]([a-z]+)", re.I
)
ASEG_HEADER = re.compile(r"Measure[:._ ]+(volume|mean|std|max|nvoxels|area\w*)", re.I)
_ATLASES = ("aparc", "aparc.DKTatlas.mapped", "aparc.DKTatlas", "aparc.mapped")  # FastSurfer: DKT
# Alternative files for the segmentation and each hemisphere, in order of preference.
_STATS_FILES = (
    ("aseg.stats", "aseg+DKT.stats", "aseg+DKT.VINN.stats"),
    *(tuple(f"{side}.{atlas}.stats" for atlas in _ATLASES) for side in ("lh", "rh")),
)
_PARCEL_MEASURES = {"ThickAvg": "thickness", "GrayVol": "volume", "SurfArea": "area"}


def is_freesurfer_id_header(header: str) -> bool:
    """Return whether FreeSurfer writes `header` above the ids, as in `lh.aparc.thickness`."""
    return bool(APARC_HEADER.fullmatch(header) or ASEG_HEADER.fullmatch(header))


def is_segmentation_header(header: str) -> bool:
    """Return whether `header` is `Measure:volume`, the id header of segmentation volumes."""
    return normalize_name(header) == "measurevolume"


def find_stats_files(subject_directory: Path) -> list[Path]:
    """Return the subject's existing stats files of the supported atlases."""
    paths = (subject_directory / "stats" / name for names in _STATS_FILES for name in names)
    return [path for path in paths if path.is_file()]


def find_subject_directories(directories: Sequence[Path]) -> list[Path]:
    """Return the subjects among `directories` and their children, except fsaverage templates."""
    return [
        path
        for directory in directories
        for path in ([directory] if _is_subject(directory) else sorted(directory.iterdir()))
        if _is_subject(path) and not path.name.startswith("fsaverage")
    ]


def _is_subject(directory: Path) -> bool:
    return any((directory / child).is_dir() for child in ("stats", "mri", "surf"))


def read_subject_directories(directories: Sequence[Path], name: str) -> RawTable:
    """Return one row per subject directory, whose name is the id."""
    rows, skipped = [], []
    files = {path: find_stats_files(path) for path in find_subject_directories(directories)}
    # All subjects must use one atlas, as atlases give the same region different boundaries.
    counts = Counter(path.name for paths in files.values() for path in paths)
    selected = {max(names, key=counts.__getitem__) for names in _STATS_FILES}
    for subject, paths in files.items():
        row = {DIRECTORY_ID_COLUMN: subject.name}
        for path in (path for path in paths if path.name in selected):
            row = _read_stats_file(path) | row  # for a total in several files, aseg's is kept
        if len(row) > 1:
            rows.append(row)
        else:
            skipped.append((subject.name, "the subject's folder has no stats files"))
    if not rows:
        raise StudyError(
            f"The directory {name} contains no <subject>/stats/aseg.stats or ?h.aparc.stats. Pass "
            "FreeSurfer's or FastSurfer's subjects directory, or the table files."
        )
    headers = [DIRECTORY_ID_COLUMN, *sorted(set[str]().union(*rows) - {DIRECTORY_ID_COLUMN})]
    columns = [build_text_column([row.get(header) for row in rows]) for header in headers]
    return RawTable("FreeSurfer folders", headers, columns, ".", tuple(skipped))


def _read_stats_file(path: Path) -> dict[str, str]:
    """Return the values by standard name, as subjects may come from different versions."""
    side = None if path.name.startswith("aseg") else path.name[:2]
    values = {}
    fields: list[str] = []
    lines = map(normalize_text, path.read_text("utf-8", "replace").splitlines())
    for line_number, line in enumerate(lines, 1):
        if line.startswith("# Measure"):
            parts = [part.strip() for part in line.split(",")]
            if len(parts) >= 4 and (side is None or parts[1] == "eTIV"):
                values[parts[1].partition(" ")[0]] = parts[-2]
        elif line.startswith("# cvs_version ") and side is None:
            values["cvs_version"] = line.removeprefix("# cvs_version ")
        elif line.startswith("# ColHeaders"):
            fields = line.split()[2:]
        elif line and not line.startswith("#"):
            try:
                row = dict(zip(fields, line.split(), strict=True))
                if side is None:
                    values[row["StructName"]] = row["Volume_mm3"]
                    continue
                for field, measure in _PARCEL_MEASURES.items():
                    values[f"{side}_{row['StructName']}_{measure}"] = row[field]
            except KeyError, ValueError:
                raise StudyError(
                    f"Line {line_number} of {path} does not match its `# ColHeaders` line. The "
                    "file may be truncated: process that subject again, or move its directory."
                ) from None
    return {recognize_region(header)[0]: value for header, value in values.items()}
