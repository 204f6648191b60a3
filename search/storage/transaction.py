"""Replace and delete files in a study directory, without losing their previous content.

Files are written to a staging directory, and then committed. `checksums.json` has the SHA-256 of
each committed file. Before a file is replaced or deleted, it is copied to `backups/` unless

- its content is unchanged, or is already under `earlier/`, or
- it is staged as `derived`, and still has its recorded checksum.

A missing or damaged `checksums.json` can therefore only cause more copies.
"""

import hashlib
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from search.config.messages import StudyError, format_list
from search.storage.files import PRIVATE_DIRECTORY_MODE, PRIVATE_FILE_MODE, write_file

CHECKSUMS_FILE = "checksums.json"
UNITS_DIRECTORY, EARLIER_DIRECTORY, BACKUPS_DIRECTORY = "units", "earlier", "backups"
_STAGING_DIRECTORY, _LOCK_FILE = ".staging", ".write.lock"
# By relative path. A file has two checksums during a commit, and none if its origin is unknown.
_CHECKSUMS = TypeAdapter(dict[str, list[str]])
_logger = logging.getLogger(__name__)  # without a handler, Python prints warnings to stderr


@contextmanager
def open_transaction(directory: Path) -> Iterator[Transaction]:
    """Yield a transaction on `directory`, and commit it unless the block raises.

    Waits for any other transaction on `directory`, so transactions must not be nested.
    """
    staging_directory = directory / _STAGING_DIRECTORY
    try:
        with FileLock(directory / _LOCK_FILE, mode=PRIVATE_FILE_MODE):
            shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
            staging_directory.mkdir(PRIVATE_DIRECTORY_MODE)
            try:
                transaction = Transaction(directory)
                yield transaction
                transaction.commit()
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
    except OSError as error:
        raise StudyError(
            f"Cannot write {error.filename or directory}: {error.strerror}. Fix the cause and run "
            "the same command again; finished work is kept."
        ) from None


class Transaction:
    """Pending changes to a study directory. Each `name` is a POSIX path relative to it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._staging_directory = directory / _STAGING_DIRECTORY
        self._new_directory = self._staging_directory / "new"
        self._is_derived: dict[str, bool] = {}  # by staged or deleted name, in commit order
        try:
            self._checksums = _CHECKSUMS.validate_json((directory / CHECKSUMS_FILE).read_bytes())
            self._has_valid_checksums = True
        except OSError, ValueError:
            self._checksums = {name: [] for name in self._list_files()}
            self._has_valid_checksums = False

    def stage(self, name: str, *, derived: bool = False) -> Path:
        """Return the path at which to write the new file or directory `name`.

        If nothing is written there, the file `name` is deleted, unless it is known to be a user's.
        `derived` means that it holds no result of its own, so an unmodified version needs no copy.
        """
        self._is_derived[name] = derived
        return self._new_directory / name

    def delete(self, name: str, *, derived: bool = False) -> None:
        """Delete the file `name`, unless this transaction writes it or it is a user's."""
        self.stage(name, derived=derived)

    def is_unmodified(self, name: str) -> bool:
        """Return whether the file `name` has the content that was last committed."""
        return _compute_checksum(self.directory / name) in self._checksums.get(name, ())

    def archive(self, name: str) -> None:
        """Copy the current files to the new directory `name`, immediately and atomically."""
        snapshot = self._staging_directory / "archive"
        for file_name in self._list_files():
            _create_parents(snapshot / file_name)
            shutil.copy2(self.directory / file_name, snapshot / file_name)
            (snapshot / file_name).chmod(PRIVATE_FILE_MODE)
        _create_parents(self.directory / name)
        shutil.move(snapshot, self.directory / name)

    def commit(self) -> None:
        """Copy what would be lost, then apply the changes in the order of staging."""
        changes = self._collect_changes()
        self._back_up_files(changes)
        # Recorded first, so that after an interruption both versions count as unmodified.
        for name, (checksum, _) in changes.items():
            if checksum and checksum not in self._checksums.setdefault(name, []):
                self._checksums[name].append(checksum)
        self._write_checksums()
        for path in sorted(self._new_directory.rglob("*/")):  # an empty one may be part of a table
            relative_path = path.relative_to(self._new_directory)
            (self.directory / relative_path).mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
        for name, (checksum, _) in changes.items():
            path = self.directory / name
            if checksum:
                staged_path = self._new_directory / name
                staged_path.chmod(PRIVATE_FILE_MODE)
                shutil.move(staged_path, path)
                self._checksums[name] = [checksum]
            else:
                path.unlink(missing_ok=True)
                del self._checksums[name]
                with suppress(OSError):  # the directory is not empty
                    path.parent.rmdir()
        self._write_checksums()

    def _collect_changes(self) -> dict[str, tuple[str | None, bool]]:
        """Return each file's new checksum, or None to delete it, and whether it is derived."""
        root, changes = self._new_directory, {}
        for name, is_derived in self._is_derived.items():
            paths = sorted((root / name).rglob("*")) if (root / name).is_dir() else [root / name]
            for path in paths:
                file_name, checksum = path.relative_to(root).as_posix(), _compute_checksum(path)
                if checksum or file_name in self._checksums:
                    if (self.directory / file_name).is_dir():
                        raise StudyError(f"{self.directory / file_name} is a directory. Rename it.")
                    changes[file_name] = checksum, is_derived
        return changes

    def _back_up_files(self, changes: dict[str, tuple[str | None, bool]]) -> None:
        if not self._has_valid_checksums:
            changes = changes | {CHECKSUMS_FILE: (None, False)}
        archives, copies = sorted(self.directory.glob(f"{EARLIER_DIRECTORY}/*/")), []
        for name, (new_checksum, is_derived) in changes.items():
            checksum, recorded = _compute_checksum(self.directory / name), self._checksums.get(name)
            is_unmodified = checksum in (recorded or ())
            if checksum is None or checksum == new_checksum or (is_derived and is_unmodified):
                continue
            archived_paths = (archive / name for archive in archives)
            copy = next((p for p in archived_paths if _compute_checksum(p) == checksum), None)
            if copy is None:
                copies.append(self._create_backup(name, checksum))
            elif not is_unmodified and recorded != []:  # else the revision's notice covers it
                copies.append(copy)
        if copies:
            names = format_list((path.relative_to(self.directory).as_posix() for path in copies), 6)
            _logger.warning(
                "Replacing files in %s. Their previous content is kept in %s.",
                self.directory,
                names,
            )

    def _create_backup(self, name: str, checksum: str) -> Path:
        """Copy the file `name` to a path named by its `checksum`, so equal content is kept once."""
        path = self.directory / BACKUPS_DIRECTORY / name
        path = path.with_stem(f"{path.stem}-{checksum[:8]}")
        while path.exists() and _compute_checksum(path) != checksum:  # the backup was edited
            path = path.with_stem(f"{path.stem}-1")
        write_file(self._staging_directory / "backup", (self.directory / name).read_bytes())
        _create_parents(path)
        shutil.move(self._staging_directory / "backup", path)
        return path

    def _list_files(self) -> list[str]:
        """Return the names of all files but units, earlier results, backups and hidden entries."""
        excluded = (UNITS_DIRECTORY, EARLIER_DIRECTORY, BACKUPS_DIRECTORY)
        return [
            path.relative_to(self.directory).as_posix()
            for entry in self.directory.glob("[!.]*")
            if entry.name not in excluded
            for path in (entry, *entry.rglob("*"))
            if path.is_file()
        ]

    def _write_checksums(self) -> None:
        content = _CHECKSUMS.dump_json(dict(sorted(self._checksums.items())), indent=1)
        write_file(self.directory / CHECKSUMS_FILE, content + b"\n")


def _compute_checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _create_parents(path: Path) -> None:
    for parent in reversed(path.parents):
        if not parent.exists():
            parent.mkdir(PRIVATE_DIRECTORY_MODE)
