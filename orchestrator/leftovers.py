"""Finds and removes the marked folders that killed runs left on the storage that they measured."""

from collections.abc import Iterator

from workload.contract.errors import UsageError
from workload.contract.locations import Location
from workload.contract.marks import FOLDER_PREFIX, MARK_PREFIX, SILENCE_OF_THE_DEAD, read_marks
from workload.contract.places import LocalPlace, Place, StorageError, open_place
from workload.contract.units import format_duration, format_size


def clean_storage(location: str, kept_too: bool, dry_run: bool) -> Iterator[str]:
    """Yields what it does. The location is what a run was given as --storage, or one run's folder in it."""
    root, lines, problems = _open(location), 0, []
    try:
        folders = [root] if read_marks(root) else [root / name for name in root.names(FOLDER_PREFIX)]
    except OSError as error:
        raise UsageError(f"--storage: cannot read {root}: {error.strerror}.") from None
    for folder in folders:
        try:
            if line := _clean_folder(folder, kept_too, dry_run):
                lines += 1
                yield line
        except OSError as error:
            problems.append(f"Cannot read {folder}: {error.strerror}.")
        except StorageError as error:
            problems.append(str(error))
    if problems:
        raise StorageError("StorageNotCleaned", "\n".join(problems), "Clean as the user that ran the benchmark.")
    if not lines:
        yield "Nothing to remove."


def _open(location: str) -> Place:
    try:
        parsed = Location.parse(location)
    except ValueError as error:
        raise UsageError(f"--storage: {error}.") from None
    if parsed.scheme == "pvc":
        raise UsageError(f"--storage: {parsed} is not mounted here. Run this where it is mounted, with that folder.")
    root = open_place(str(Location("gs", parsed.container, parsed.path)) if parsed.scheme else parsed.path)
    if isinstance(root, LocalPlace):
        if not root.path.is_dir():
            raise UsageError(f"--storage: {root} is not a folder.")
        return LocalPlace(root.path.resolve())
    return root


def _clean_folder(folder: Place, kept_too: bool, dry_run: bool) -> str | None:
    if (isinstance(folder, LocalPlace) and folder.path.is_symlink()) or not (marks := read_marks(folder)):
        return None
    if any(mark.may_be_running for mark in marks):
        silence = format_duration(SILENCE_OF_THE_DEAD.total_seconds())
        return f"Left {folder}: its run may be going on. One on another machine counts as dead after {silence}."
    size = format_size(sum(folder.sizes().values()))
    if any(mark.keep for mark in marks) and not kept_too:
        return f"Left {folder} ({size}): keep_files kept it. --all removes such folders."
    if not dry_run:
        folder.remove(last=MARK_PREFIX)
    return f"{'Would remove' if dry_run else 'Removed'} {folder} ({size})"
