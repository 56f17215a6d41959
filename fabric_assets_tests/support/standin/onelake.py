"""The part of the Blob API that is used, over the folder that the stand-in's Spark also sees."""

import re
import threading
import uuid
from email.utils import formatdate
from xml.sax.saxutils import escape


def _facts(path):
    stat = path.stat()
    return {
        "Last-Modified": formatdate(stat.st_mtime, usegmt=True),
        "Etag": f"0x{stat.st_mtime_ns:X}",
        "Content-Length": stat.st_size,
        "Content-Type": "application/octet-stream",
    }


class OneLake:
    def __init__(self, folder, accepts):
        self.folder = folder
        self._accepts = accepts
        self.tokens = set()
        self.bytes_read = 0
        self.forbidden = False
        # Of a create-if-absent that finds a file; 412 is as likely.
        self.race_status = 409
        self.ignores_conditions = False  # create-if-absent overwrites
        self.failing_deletes = 0  # this many give 503
        self.paused = False
        self.closed_folders = []  # such as a shortcut whose target this identity cannot read
        self.changes = []  # each request that would change something
        self._lock = threading.Lock()

    def respond(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        self.tokens.add(token)
        if request.method not in ("GET", "HEAD"):
            self.changes.append(f"{request.method} {request.path}")
        if self.forbidden or not self._accepts(token, "storage"):
            return 403 if self.forbidden else 401, {}, b""
        if self.paused:
            return 404, {}, b"<Error><Code>CapacityNotActive</Code></Error>"
        path = self.folder / request.path.lstrip("/")
        asked_for = path / request.query.get("prefix", "")
        if any(
            asked_for.is_relative_to(folder) for folder in self.closed_folders
        ):
            return 403, {}, b""
        if request.query.get("comp") == "list":
            return 200, {}, self._list(path, request.query).encode()
        if request.query.get("comp") == "batch":
            return (
                400,
                {},
                b"Either WorkspaceId or ArtifactId are missing in the request",
            )
        if request.method == "PUT":
            return self._put(path, request)
        if request.method == "DELETE":
            return self._delete(path), {}, b""
        if not path.is_file():
            return 404, {}, b""
        content = path.read_bytes()
        if asked := re.fullmatch(
            r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")
        ):
            start = int(asked[1])
            part = content[start : int(asked[2] or len(content)) + 1]
            where = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
            self.bytes_read += len(part)
            return (
                206,
                _facts(path)
                | {"Content-Length": len(part), "Content-Range": where},
                part,
            )
        self.bytes_read += len(content) * (request.method == "GET")
        return 200, _facts(path), content

    def _delete(self, path):
        """Folders are real: one stays when its blobs go, and can be deleted only when empty."""
        with self._lock:
            if self.failing_deletes:
                self.failing_deletes -= 1
                return 503
            try:
                path.rmdir() if path.is_dir() else path.unlink()
            except (FileNotFoundError, NotADirectoryError):
                return 404
            except OSError:
                return 409
        return 202

    def _put(self, path, request):
        with self._lock:
            only_if_absent = request.headers.get("If-None-Match") == "*"
            if only_if_absent and path.exists() and not self.ignores_conditions:
                return self.race_status, {}, b""
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.folder / uuid.uuid4().hex
            draft.write_bytes(request.body)
            draft.rename(path)
        return 201, {"Etag": _facts(path)["Etag"]}, b""

    def _list(self, container, query):
        folder = container / query.get("prefix", "")
        blobs = []
        for path in sorted(
            folder.glob("*" if "delimiter" in query else "**/*"), key=str
        ):
            name = path.relative_to(container).as_posix()
            if path.is_dir() and "delimiter" in query:
                blobs.append(
                    f"<BlobPrefix><Name>{escape(name)}/</Name></BlobPrefix>"
                )
            elif path.is_file() and name >= query.get("startFrom", ""):
                facts = "".join(
                    f"<{key}>{value}</{key}>"
                    for key, value in _facts(path).items()
                )
                blobs.append(
                    f"<Blob><Name>{escape(name)}</Name><Properties>{facts}</Properties></Blob>"
                )
        return f"<EnumerationResults><Blobs>{''.join(sorted(blobs))}</Blobs></EnumerationResults>"
