"""Lets Spark reach the local lakehouses at `abfss://` addresses, through Hadoop's mount table.

Hadoop has one file system for each workspace and host, and reads its mounts when it is
first opened. An address that leads nowhere is mounted on a scheme that does not exist.
So using it fails without reaching a network, and the error carries the number of our
reason.
"""

import re
import threading
from typing import Any
from urllib.parse import unquote

from fabric_assets.engines.local.onelake.folders import Folders
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import NO_DEFAULT, LakehouseFacts

WORKSPACE_ID = "00000000-0000-4000-8000-000000000001"
ONELAKE_HOST = "onelake.dfs.fabric.microsoft.com"
WORKSPACE_ADDRESS = f"abfss://{WORKSPACE_ID}@{ONELAKE_HOST}"
NO_LAKEHOUSE = f"{WORKSPACE_ADDRESS}/no-default-lakehouse"

_SCHEMES = ("abfss", "abfs", "wasbs", "wasb")
# There is no such class. It serves an address that we never saw.
_NOT_MOUNTED = "fabric_assets.NotMounted"
_MOUNTING = "org.apache.hadoop.fs.viewfs.ViewFileSystemOverloadScheme"
HADOOP_SETTINGS = {
    "fs.defaultFS": WORKSPACE_ADDRESS,
    # Which an RDD's reader insists on.
    "fs.file.impl": "org.apache.hadoop.fs.LocalFileSystem",
    **{f"fs.{scheme}.impl": _MOUNTING for scheme in _SCHEMES},
    **{
        f"fs.viewfs.overload.scheme.target.{scheme}.impl": _NOT_MOUNTED
        for scheme in _SCHEMES
    },
}

_PIECE = r"""[^/\s'"`]"""
_ADDRESS = re.compile(
    rf"(?P<root>(abfss?|wasbs?)://{_PIECE}+@{_PIECE}+)/*(?P<item>{_PIECE}*)",
)
_PLAIN_ROOT = re.compile(r"\w+://[\w.%-]+@[\w.-]+")
_REFUSED = re.compile(r"fabric-assets-refusal-(\d+)")


def address_of(lakehouse: LakehouseFacts) -> str:
    return f"{WORKSPACE_ADDRESS}/{lakehouse.id}"


def absolute(folders: Folders, path: str) -> str:
    """Turns a path such as `Files/x` into an address. Any other stays as it is."""
    if re.match(r"/|\w+:", path):
        return path
    names = folders.names
    home = folders.home or names.default
    start = address_of(names.lakehouse(home)) if home else NO_LAKEHOUSE
    return f"{start}/{path.removeprefix('./')}"


class Mounts:
    """The mounts of one notebook. `close` takes them away again."""

    def __init__(self, context: Any, folders: Folders) -> None:
        self._java = context._jvm
        hadoop = self._java.org.apache.hadoop
        shared_settings = context._jsc.hadoopConfiguration()
        # Neither the lakehouses nor `file:` addresses get Hadoop's checksum files.
        self._hadoop = hadoop.conf.Configuration(shared_settings)
        self._hadoop.set(
            "fs.file.impl",
            "org.apache.hadoop.fs.RawLocalFileSystem",
        )
        hadoop.fs.FileSystem.getLocal(shared_settings).setWriteChecksum(False)
        self._folders = folders
        self._lock = threading.RLock()
        self._seen: set[tuple[str, str]] = set()
        self._open: dict[str, Any] = {}  # a file system by its root
        self._reasons: list[str] = []

        temporary_folder = self._java.System.getProperty("java.io.tmpdir")
        scratch = self._java.java.io.File(temporary_folder)
        links = {
            # A stream without a checkpoint of its own gets one there, with no scheme.
            scratch.getCanonicalPath(): scratch.toURI().toString(),
            "/no-default-lakehouse": self._refusing(NO_DEFAULT),
        }
        for path, target in links.items():
            self._link(WORKSPACE_ADDRESS, path, target)
            top_folder = path.split("/")[1]
            self._seen.add((WORKSPACE_ADDRESS, top_folder))
        self._link_lakehouses(WORKSPACE_ADDRESS)
        self._reopen(WORKSPACE_ADDRESS)

    def prepare_for(self, text: str) -> None:
        """Mounts each address in a text that is about to go to Spark.

        It may be mere data.
        """
        for match in _ADDRESS.finditer(text):
            root = match["root"]
            item = match["item"]
            with self._lock:
                if (root, item) not in self._seen:
                    self._mount(root, item)

    def reason_in(self, error: str) -> str | None:
        """Returns our reason, if Spark's error comes of an address that we refused."""
        refusal = _REFUSED.search(error)
        if refusal:
            return self._reasons[int(refusal[1])]
        if _NOT_MOUNTED in error:
            return (
                "It uses storage outside OneLake, at an address that only Spark has"
                " seen."
            )
        return None

    def close(self) -> None:
        for file_system in self._open.values():
            file_system.close()

    def _mount(self, root: str, item: str) -> None:
        self._seen.add((root, item))
        if not _PLAIN_ROOT.fullmatch(root):  # such as a template with braces
            return
        item_path = f"/{item or '_'}"
        try:
            self._folders.names.path(root + item_path)
        except SettingsError as error:
            is_outside = "outside OneLake" in str(error)
            if root in self._open and (is_outside or not item):
                return
            if is_outside:
                self._link_outside(root, str(error))
            else:
                self._link_lakehouses(root)
                self._link(root, item_path, self._refusing(str(error)))
        else:
            self._link_lakehouses(root)
            self._link_lakehouse(root, item)
        self._reopen(root)

    def _link_lakehouses(self, root: str) -> None:
        if root in self._open:
            return
        lakehouses = self._folders.names.lakehouses.values()
        ids = {facts.id for facts in lakehouses}
        for item in ids:
            self._link_lakehouse(root, item)

    def _link_lakehouse(self, root: str, item: str) -> None:
        self._seen.add((root, item))
        name = re.sub(r"(?i)\.lakehouse$", "", unquote(item))
        facts = self._folders.names.lakehouse(name)
        folder = self._folders.lakehouse(facts.name)
        self._link(root, f"/{item}", folder.as_uri())

    def _link_outside(self, root: str, reason: str) -> None:
        self._link(root, "", self._refusing(reason))
        for address, folder in self._folders.outside_folders():
            if f"{address}/".startswith(f"{root}/"):
                folder.mkdir(parents=True, exist_ok=True)
                self._link(root, address.removeprefix(root), folder.as_uri())

    def _refusing(self, reason: str) -> str:
        """Returns an address whose use fails, with an error that leads to `reason`."""
        number = len(self._reasons)
        self._reasons.append(reason)
        return f"fabric-assets-refusal-{number}://nowhere/"

    def _link(self, root: str, path: str, target: str) -> None:
        """Mounts `target` at a path. An empty path covers all that no other link does."""
        kind = f"link.{path}" if path else "linkFallback"
        _, _, authority = root.partition("://")
        self._hadoop.set(f"fs.viewfs.mounttable.{authority}.{kind}", target)

    def _reopen(self, root: str) -> None:
        """Opens a root's file system anew, so that it reads the present mounts.

        Hadoop keeps it, and hands it to all that ask, whatever their settings.
        """
        hadoop_fs = self._java.org.apache.hadoop.fs
        if root in self._open:
            self._open.pop(root).close()
        uri = self._java.java.net.URI(root)
        file_system = hadoop_fs.FileSystem.get(uri, self._hadoop)
        self._open[root] = file_system
        if root == WORKSPACE_ADDRESS:
            home = absolute(self._folders, "")
            file_system.setWorkingDirectory(hadoop_fs.Path(home))
