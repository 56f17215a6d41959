"""A tree of files that both Dagster and Spark can reach."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from obstore import exceptions
from obstore.store import LocalStore

from fabric_assets.errors import (
    AccessError,
    CapacityPaused,
    FabricAssetsError,
    TransientError,
    raise_if_paused,
)

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

STATE = "Files/fabric-assets"  # all that the product keeps outside its tables
SAMPLE = "sample"  # in a local lakehouse: the folder of the one that holds made-up data
NameTest = Callable[[str], bool]
_PARTS_UPLOADED_AT_ONCE = 4
_FILES_LISTED_AT_ONCE = 5000
# As the local store names one.
_UNFINISHED_UPLOAD = re.compile(rb"[^#]*#[0-9]+")


@dataclass(frozen=True)
class File:
    """A file as a listing gives it. Its path is relative to the lakehouse."""

    path: str
    size: int
    modified: datetime
    etag: str | None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def is_addressable(path: str) -> bool:
    """Whether the store can open a path.

    It refuses control characters, and bytes that are not UTF-8. Python shows those as
    surrogates.
    """
    return not re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", path)


def _file(meta: "ObjectMeta") -> File:
    return File(
        meta["path"],
        meta["size"],
        meta["last_modified"],
        meta["e_tag"],
    )


class RenewableOptions(dict[str, str]):
    """Storage options whose token can be renewed, since a scan may outlast it."""

    renew: Callable[[], tuple[dict[str, str], int]]


def polars_access(options: dict[str, str] | None) -> dict[str, Any]:
    """The arguments by which a Polars scan reaches storage."""
    if not isinstance(options, RenewableOptions):
        return {"storage_options": options or None, "credential_provider": None}
    lasting = {
        name: value for name, value in options.items() if name != "bearer_token"
    }
    return {"storage_options": lasting, "credential_provider": options.renew}


@dataclass(frozen=True)
class Lakehouse:
    """The files of a lakehouse, in a local folder or in OneLake.

    Paths are relative to the lakehouse.

    Example:
        lakehouse = Lakehouse.in_folder(Path("lakehouse"))
        lakehouse.read("Files/sales/2026-03-01.csv")
    """

    store: "ObjectStore"
    spark_root: str
    native_root: str  # for deltalake and Polars, with `options`
    # Called for each use, so that tokens are fresh.
    options: Callable[[], dict[str, str]]
    # The root of an absolute path, the rest.
    elsewhere: Callable[[str], tuple["Lakehouse", str]]
    tables: str = "Tables"
    # For a store whose own delete does not work.
    remove: Callable[[str], None] | None = None
    # Where a reader looks for the tables that this one lacks.
    sample: "Lakehouse | None" = None

    @classmethod
    def in_folder(cls, folder: Path) -> "Lakehouse":
        """A lakehouse on this machine. The folder is created if it is not there."""

        def elsewhere(path: str) -> tuple[Lakehouse, str]:
            if "://" in path:
                raise AccessError(
                    f"{path} is not a local path. Set FABRIC_WORKSPACE to reach it.",
                )
            root = Path(Path(path).anchor)
            return cls.in_folder(root), Path(path).relative_to(root).as_posix()

        folder = folder.resolve()
        try:
            store = LocalStore(folder, mkdir=True, automatic_cleanup=False)
        except (OSError, exceptions.BaseError) as error:
            raise AccessError(
                f"Cannot use {folder} as a lakehouse: {error}",
            ) from error
        root = folder.as_posix().rstrip("/")
        return cls(store, f"file://{root}", root, dict, elsewhere)

    def uri(self, path: str) -> str:
        """What Spark calls the path."""
        return f"{self.spark_root}/{path}"

    @contextmanager
    def _translated(self, path: str) -> Iterator[None]:
        """Turns the store's errors into ours.

        A missing file stays FileNotFoundError.
        """
        try:
            yield
        except FileNotFoundError as error:
            raise_if_paused(str(error))
            raise
        except (exceptions.BaseError, PermissionError) as error:
            raise_if_paused(str(error))
            cause = str(error).partition("\n")[0]
            # A refused listing comes as a generic error, so the text decides.
            if re.search(
                "401 Unauthorized|403 Forbidden|Permission denied",
                cause,
            ):
                raise AccessError(
                    f"No access to {self.uri(path)}. On Fabric, give this identity the"
                    " Contributor role in the workspace, and allow apps outside Fabric"
                    " to access OneLake.",
                ) from error
            raise TransientError(
                f"Could not reach {self.uri(path)}: {cause}",
            ) from error

    def read(self, path: str) -> bytes:
        """A whole file. Raises FileNotFoundError if there is none."""
        with self._translated(path):
            return bytes(self.store.get(path).bytes())

    def create(self, path: str, content: bytes) -> bool:
        """Writes a whole file at once.

        False if a file is there already; that one stays.
        """
        taken = (
            exceptions.AlreadyExistsError,
            exceptions.PreconditionError,
        )  # 409, 412
        with self._translated(path), suppress(*taken):
            self.store.put(path, content, mode="create", use_multipart=False)
            return True
        return False

    def replace(self, path: str, content: bytes) -> None:
        """Writes a whole small file at once, in place of any that is there."""
        with self._translated(path):
            self.store.put(path, content, use_multipart=False)

    def upload(self, path: str, local_file: Path) -> None:
        """Writes a file a part at a time, replacing any that is there.

        It appears whole.
        """
        with local_file.open("rb") as content, self._translated(path):
            self.store.put(
                path,
                content,
                max_concurrency=_PARTS_UPLOADED_AT_ONCE,
            )

    def copy(self, source: str, target: str) -> int:
        """Copies a file by way of this machine's disk, and returns its size."""
        with self._translated(source), tempfile.TemporaryFile() as local:
            size = sum(map(local.write, self.store.get(source)))
            local.seek(0)
            self.store.put(
                target,
                local,
                max_concurrency=_PARTS_UPLOADED_AT_ONCE,
            )
            return size

    def walk(self, folder: str) -> list[File]:
        """The files in a folder, at any depth.

        Those that are not addressable are left out, since they are never ours.
        """
        with suppress(FileNotFoundError), self._translated(folder):
            with self._unless_a_local_name_is_refused():
                listing = self.store.list(
                    folder,
                    chunk_size=_FILES_LISTED_AT_ONCE,
                )
                return [_file(meta) for meta in listing.collect()]
            folders, files = self._local_children(folder)
            files = [file for file in files if is_addressable(file.path)]
            for child in filter(is_addressable, folders):
                files += self.walk(child)
            return files
        return []

    def children(
        self,
        folder: str,
        is_wanted: NameTest | None = None,
    ) -> tuple[list[str], list[File]]:
        """The folders and the files directly in `folder`, also those that are not addressable.

        Files whose names fail `is_wanted` may be left out. That saves time on a disk,
        which is asked about each file in turn.
        """
        is_local = isinstance(self.store, LocalStore)
        lists_disk_itself = is_local and (
            is_wanted or not is_addressable(folder)
        )
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            self._translated(folder),
        ):
            if not lists_disk_itself:
                with self._unless_a_local_name_is_refused():
                    listing = self.store.list_with_delimiter(folder or None)
                    files = [_file(meta) for meta in listing["objects"]]
                    return list(listing["common_prefixes"]), files
            return self._local_children(folder, is_wanted)
        return [], []

    def _unless_a_local_name_is_refused(self) -> AbstractContextManager[None]:
        """Leaves the block if a local listing meets a name that is not addressable.

        The store gives up the whole listing then, so the caller must list the disk
        itself.
        """
        is_local = isinstance(self.store, LocalStore)
        return (
            suppress(exceptions.InvalidPathError) if is_local else nullcontext()
        )

    def _local_children(
        self,
        folder: str,
        is_wanted: NameTest | None = None,
    ) -> tuple[list[str], list[File]]:
        folders = []
        files = []
        # As bytes, because the store reads names as UTF-8 whatever the locale is.
        with os.scandir(
            f"{self.native_root}/{folder}".encode(errors="surrogateescape"),
        ) as entries:
            for entry in entries:
                name = entry.name.decode(errors="surrogateescape")
                if is_wanted and not is_wanted(name) and not entry.is_dir():
                    continue
                path = f"{folder}/{name}".lstrip("/")
                with suppress(FileNotFoundError):
                    if entry.is_dir():
                        folders.append(path)
                    elif not is_addressable(path):
                        stat = entry.stat()
                        modified = datetime.fromtimestamp(stat.st_mtime, UTC)
                        files.append(File(path, stat.st_size, modified, None))
                    elif not _UNFINISHED_UPLOAD.fullmatch(entry.name):
                        files.append(_file(self.store.head(path)))
        return sorted(folders), files

    def delete(self, paths: Sequence[str]) -> None:
        """Deletes files. It tries every path, then raises one error if any is left."""
        remove = self.remove or self.store.delete
        failures: list[Exception] = []
        for path in paths:
            try:
                with suppress(FileNotFoundError), self._translated(path):
                    remove(path)
            except CapacityPaused:
                raise
            except (FabricAssetsError, OSError) as error:
                failures.append(error)
        if len(failures) < len(paths):
            self._remove_emptied_folders(paths)
        if failures:
            all_were_refused = all(
                isinstance(error, AccessError) for error in failures
            )
            error_type = AccessError if all_were_refused else TransientError
            raise error_type(
                f"Could not delete {len(failures):,} of {len(paths):,} files. "
                f"The first: {failures[0]}",
            ) from failures[0]

    def _remove_emptied_folders(self, deleted: Sequence[str]) -> None:
        """Removes the folders of deleted files that are now empty, the deepest first."""
        folders = {
            folder for path in deleted for folder in PurePosixPath(path).parents
        }
        deepest_first = sorted(
            folders,
            key=lambda folder: len(folder.parts),
            reverse=True,
        )
        occupied: set[PurePosixPath] = set()
        for folder in deepest_first:
            if self._stays_when_empty(folder) or folder in occupied:
                continue
            if not self.remove_if_empty(str(folder)):
                occupied.update(folder.parents)

    def _stays_when_empty(self, folder: PurePosixPath) -> bool:
        """A table's own folder does, as do those directly in `Files` and in `STATE`."""
        is_in_schema = self.tables != "Tables" and folder.is_relative_to(
            "Tables",
        )
        kept_levels = 3 if is_in_schema or folder.is_relative_to(STATE) else 2
        return len(folder.parts) <= kept_levels

    def remove_if_empty(self, folder: str) -> bool:
        """Removes a folder that holds nothing. True if it did."""
        # An empty folder harms nothing.
        with suppress(FabricAssetsError, OSError):
            if isinstance(self.store, LocalStore):
                Path(self.native_root, folder).rmdir()
                return True
            # OneLake has real folders. It should refuse to delete a full one, but is
            # not asked to.
            if self.remove and self.children(folder) == ([], []):
                self.remove(folder)
                return True
        return False

    def delete_folder(self, folder: str) -> None:
        """Deletes every file in a folder, at any depth."""
        self.delete([file.path for file in self.walk(folder)])
