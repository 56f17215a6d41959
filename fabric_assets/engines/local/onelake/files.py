"""`notebookutils.fs`, on the local lakehouses."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabric_assets.engines.local.onelake.addresses import absolute
from fabric_assets.engines.local.onelake.folders import Folders, refuse_if_owned
from fabric_assets.engines.local.onelake.refusal import refuse
from fabric_assets.lakehouse.names import MOUNT


@dataclass(frozen=True)
class FileInfo:
    name: str
    path: str
    size: int
    isDir: bool
    isFile: bool
    modifyTime: int  # in milliseconds


@dataclass(frozen=True)
class MountPointInfo:
    mountPoint: str
    source: str
    localPath: str
    scope: str = "job"
    storageType: str = "Lakehouse"


class Disk:
    """Guards the user's own files.

    On Fabric, the driver's disk is thrown away with its session.

    Outside the lakehouses, `notebookutils` changes only what the notebook has made, and
    what it makes there is removed when the notebook ends.
    """

    def __init__(self, folders: Folders, scratch: Path) -> None:
        self._free = [
            folder.resolve() for folder in (scratch, *folders.lakehouses())
        ]
        # By the clock that files get their times from.
        self._started = scratch.stat().st_mtime_ns
        self._made: list[Path] = []

    def check_may_change(self, path: Path) -> None:
        """Refuses a path that the user had before, and notes one that is new."""
        if path.name == "..":
            place = path.resolve()
        else:  # a link itself, and not its target
            place = path.parent.resolve() / path.name
        if any(place.is_relative_to(folder) for folder in self._free):
            return
        if not (place.exists() or place.is_symlink()):
            missing = [
                folder
                for folder in (place, *place.parents)
                if not folder.exists()
            ]
            self._made.append(missing[-1])
        elif any(map(self._is_older, _all_in(place))):
            refuse(
                f"{path} is on your own disk, outside the local OneLake, and this"
                " notebook did not make it. So notebookutils does not change it.",
            )

    def _is_older(self, path: Path) -> bool:
        return path.lstat().st_mtime_ns < self._started

    def remove_what_was_made(self) -> None:
        for path in self._made:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


def _all_in(path: Path) -> Iterator[Path]:
    yield path
    yield from path.rglob("*")


@dataclass(frozen=True)
class Files:
    """`notebookutils.fs`, with its own names for arguments."""

    _folders: Folders
    _disk: Disk
    # In a Python notebook, where relative paths start.
    _own_folder: Path | None = None
    _mounts: dict[str, MountPointInfo] = field(default_factory=dict)

    def _path(self, path: str) -> Path:
        if self._own_folder and not re.match(r"/|\w+:", str(path)):
            return self._own_folder / path
        return self._folders.path(path)

    def _to_change(self, path: str | Path) -> Path:
        local_path = path if isinstance(path, Path) else self._path(path)
        self._disk.check_may_change(local_path)
        refuse_if_owned(local_path)
        return local_path

    def _to_remove(self, path: str) -> Path:
        local_path = self._path(path)
        parent, _, name = path.rstrip("/").rpartition("/")
        if re.search("(Files|Tables)", parent):
            entry = self._path(parent) / name
            if entry.is_symlink():
                return self._to_change(entry)  # a shortcut, and not its target
        for lakehouse in self._folders.lakehouses():
            # As for an empty name.
            if lakehouse.is_relative_to(local_path.resolve()):
                refuse(f"Removing '{path}' would remove the whole lakehouse.")
        return self._to_change(local_path)

    def _new(self, path: str | Path) -> Path:
        file = self._to_change(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        return file

    def mount(
        self,
        source: str,
        mountPoint: str,
        extraConfigs: Any = None,
    ) -> bool:
        name = _mount_name(mountPoint)
        self._mounts[name] = MountPointInfo(
            name,
            source,
            str(self._path(source)),
        )
        return True

    def unmount(self, mountPoint: str, extraConfigs: Any = None) -> bool:
        removed = self._mounts.pop(_mount_name(mountPoint), None)
        return removed is not None

    def mounts(self, extraConfigs: Any = None) -> list[MountPointInfo]:
        mounted = list(self._mounts.values())
        if self._folders.names.default:
            source = absolute(self._folders, "").rstrip("/")
            local_path = str(self._folders.path(MOUNT))
            default = MountPointInfo(
                "/default",
                source,
                local_path,
                scope="default_lh",
            )
            mounted.insert(0, default)
        return mounted

    def getMountPath(self, mountPoint: str, scope: str = "") -> str:
        paths = {mount.mountPoint: mount.localPath for mount in self.mounts()}
        return paths[_mount_name(mountPoint)]

    def ls(self, dir: str) -> list[FileInfo]:
        """Lists a folder, or a single file.

        Each path has the form in which `dir` was given. A relative one becomes an address.
        """
        local_path = self._path(dir)
        is_on_own_disk = self._own_folder and not re.match(r"\w+:", dir)
        if is_on_own_disk:
            start = str(local_path)
        else:
            start = absolute(self._folders, dir).rstrip("/")
        if start.startswith("/") and not self._own_folder:
            start = f"file:{local_path}"
        if local_path.is_file():
            return [_info(local_path, start)]
        return [
            _info(path, f"{start}/{path.name}")
            for path in sorted(local_path.iterdir())
            if not path.name.endswith(".view") and path.exists()
        ]

    def exists(self, file: str) -> bool:
        return self._path(file).exists()

    def mkdirs(self, dir: str) -> bool:
        if not self._path(dir).is_dir():
            self._new(dir).mkdir()
        return True

    def head(self, file: str, max_bytes: int = 100 * 1024) -> str:
        with self._path(file).open("rb") as stream:
            return stream.read(max_bytes).decode(errors="replace")

    def put(self, file: str, content: str, overwrite: bool = False) -> bool:
        with self._new(file).open("wb" if overwrite else "xb") as stream:
            stream.write(content.encode())
        return True

    def append(
        self,
        file: str,
        content: str,
        createFileIfNotExists: bool = False,
    ) -> bool:
        if not (createFileIfNotExists or self.exists(file)):
            raise FileNotFoundError(file)
        with self._new(file).open("ab") as stream:
            stream.write(content.encode())
        return True

    def _target(self, source: Path, dest: str) -> Path:
        """As in Hadoop, what is copied or moved to a folder goes into it."""
        target = self._path(dest)
        return target / source.name if target.is_dir() else target

    def cp(self, src: str, dest: str, recurse: bool = False) -> bool:
        source = self._path(src)
        target = self._new(self._target(source, dest))
        if source.is_dir() and recurse:
            shutil.copytree(
                source,
                target,
                dirs_exist_ok=True,
                copy_function=shutil.copyfile,
            )
        else:
            shutil.copyfile(source, target)
        return True

    def fastcp(
        self,
        src: str,
        dest: str,
        recurse: bool = True,
        extraConfigs: Any = None,
    ) -> bool:
        return self.cp(src, dest, recurse)

    def mv(
        self,
        src: str,
        dest: str,
        create_path: bool | None = None,
        overwrite: bool = False,
    ) -> bool:
        """Moves a file or folder. Only a Python notebook makes a missing folder unasked."""
        source = self._to_remove(src)
        target = self._to_change(self._target(source, dest))
        if target.exists() and not overwrite:
            raise FileExistsError(dest)
        if create_path is None:
            create_path = bool(self._own_folder)
        if create_path:
            target.parent.mkdir(parents=True, exist_ok=True)
        elif not target.parent.is_dir():
            raise FileNotFoundError(
                f"The folder of {dest} does not exist. Pass create_path=True.",
            )
        shutil.move(source, target)
        return True

    def rm(self, dir: str, recurse: bool = False) -> bool:
        path = self._to_remove(dir)
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        elif recurse:
            shutil.rmtree(path)
        else:
            path.rmdir()
        return True


def _info(path: Path, address: str) -> FileInfo:
    size = path.stat().st_size if path.is_file() else 0
    modified = int(path.stat().st_mtime * 1000)
    return FileInfo(
        name=path.name,
        path=address,
        size=size,
        isDir=path.is_dir(),
        isFile=path.is_file(),
        modifyTime=modified,
    )


def _mount_name(mount_point: str) -> str:
    return "/" + mount_point.strip("/")
