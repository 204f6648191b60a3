"""Archive a finished result under `earlier/` before a run replaces it, and list what changed."""

from pathlib import Path
from typing import Any

from search.config.study import Study
from search.storage import migrations
from search.storage.directory import MANIFEST_FILE, UNKNOWN_CHANGES, Manifest, Revision
from search.storage.transaction import EARLIER_DIRECTORY, Transaction

_COMPARED_SECTIONS = ("tasks", "space", "evaluation", "seed")
_RESULTS_FILE = "results.csv"


def is_same_computation(stored: Manifest, planned: Manifest, study: Study) -> bool:
    """Return whether running `study` repeats `stored`, with the same code and packages."""
    # `result_key` omits data options that only affect tables, such as `describe`.
    return (
        stored.result_key == planned.result_key
        and stored.versions == planned.versions
        and _dump_data_options(Study(**stored.study)) == _dump_data_options(study)
    )


def archive_results(
    transaction: Transaction, stored: Manifest | None, study: Study
) -> tuple[Revision, ...]:
    """Archive any finished result that `study` replaces, and return the directory's revisions.

    `stored` is the directory's manifest, or None if that is missing or damaged. An existing archive
    is never written to.
    """
    directory = transaction.directory
    archives = _list_archives(directory)
    revisions = list(stored.revisions) if stored else _recover_revisions(directory, archives, study)
    if not (stored.finished if stored else (directory / _RESULTS_FILE).exists()):
        # The last finished result, if any, is already archived.
        if stored and revisions and Manifest.read_if_valid(directory / revisions[-1].folder):
            revisions[-1] = _build_revision(directory, revisions[-1].folder, study)
        return tuple(revisions)
    if archives and _read_result(directory / archives[-1]) == _read_result(directory):
        archive = archives[-1]  # by a run that was interrupted before it wrote its manifest
    else:
        used_names = [*archives, *(revision.folder for revision in revisions)]
        archive = f"{EARLIER_DIRECTORY}/{max(map(_parse_number, used_names), default=0) + 1}"
        transaction.archive(archive)
    older = [revision for revision in revisions if revision.folder != archive]
    return (*older, _build_revision(directory, archive, study))


def _parse_number(archive: str) -> int:
    name = Path(archive).name
    return int(name) if name.isdecimal() else 0


def _list_archives(directory: Path) -> list[str]:
    names = (f"{EARLIER_DIRECTORY}/{p.name}" for p in directory.glob(f"{EARLIER_DIRECTORY}/*"))
    return sorted(filter(_parse_number, names), key=_parse_number)


def _read_result(directory: Path) -> list[bytes | None]:
    paths = (directory / MANIFEST_FILE, directory / _RESULTS_FILE)
    return [path.read_bytes() if path.is_file() else None for path in paths]


def _recover_revisions(directory: Path, archives: list[str], study: Study) -> list[Revision]:
    """Return the revisions that a lost manifest listed, from the manifests of `archives`."""
    revisions: dict[str, Revision] = {}
    for archive in archives:
        if manifest := Manifest.read_if_valid(directory / archive):
            revisions |= {revision.folder: revision for revision in manifest.revisions}
        changed = _build_revision(directory, archive, study).changed or UNKNOWN_CHANGES
        revisions[archive] = Revision(folder=archive, changed=changed)
    return sorted(revisions.values(), key=lambda revision: _parse_number(revision.folder))


def _dump_data_options(study: Study) -> dict[str, Any]:
    return study.data.model_dump(exclude={"tables", "features"})


def _build_revision(directory: Path, archive: str, study: Study) -> Revision:
    """Return the revision that lists how `study` differs from the one in `archive`."""
    manifest = Manifest.read_if_valid(directory / archive)
    if manifest is None:
        return Revision(folder=archive, changed=UNKNOWN_CHANGES)
    if not migrations.has_comparable_settings(manifest.format_version):
        return Revision(folder=archive, changed=())
    old = manifest.resolve_study(directory)
    changed = [name for name in _COMPARED_SECTIONS if getattr(old, name) != getattr(study, name)]
    if old.data.features != study.data.features:
        changed.append("feature sets")
    if _dump_data_options(old) != _dump_data_options(study):
        changed.append("data section")
    return Revision(folder=archive, changed=tuple(changed))


def find_replaced_models(directory: Path, manifest: Manifest) -> set[Path]:
    """Return the model directories that only the last archived result refers to."""
    if not manifest.revisions:
        return set()
    archived = Manifest.read_if_valid(directory / manifest.revisions[-1].folder)
    previous = {directory / search.model for search in archived.searches} if archived else set()
    current = {directory / search.model for search in manifest.searches}
    return (previous - current) & set(directory.glob("models/*"))
