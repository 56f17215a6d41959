"""Tells a file's format from its first bytes, and unpacks it until it can be read in pieces."""

import codecs
import gzip
import re
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import InputFile, Refusal, Request
from fabric_assets.sales.job.formats import workbooks
from fabric_assets.sales.job.formats.csv_text import open_csv
from fabric_assets.sales.job.formats.json_text import open_json
from fabric_assets.sales.job.formats.layout import check_groups
from fabric_assets.sales.job.formats.parquet import open_parquet
from fabric_assets.sales.job.formats.sheets import xls_sheets, xlsx_sheets
from fabric_assets.sales.job.formats.source import Source
from fabric_assets.sales.job.names import listed, shorten

MAX_RATIO = 100
MIN_UNPACKED_LIMIT = 256 << 20
MAX_MEMBERS = 10_000
_SAVE_AS = "Save it as .xlsx or CSV."
_OTHER_FORMATS = {
    rb"%PDF": "a PDF",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|table|h1)": "an HTML page",
    rb"(\xef\xbb\xbf)?\s*<(\?xml|[\w:]+[ >].*</)": "XML",
    rb"7z\xbc\xaf|Rar!\x1a|BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": (
        "another kind of archive"
    ),
    rb"(?s:.{257})ustar": "a tar archive",
    rb"Obj\x01|ORC[\x00-\x1f]|ARROW1|SQLite format|\x89PNG|\xff\xd8\xff|\{\\rtf": (
        "no sales export"
    ),
}
_OTHER_ZIPS = {
    "mimetype": "an OpenDocument file",
    "[Content_Types].xml": "an Office file other than .xlsx",
    "Index/Document.iwa": "a Numbers file",
}
_LITTER = re.compile(
    r"(?i)(^|/)(__MACOSX/|\.[^./]|~\$|(thumbs\.db|desktop\.ini|_SUCCESS)$)|/$",
)
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?(\{\s*["}]|(?<=[\[\s])\]\s*$)')
_PACKINGS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGED = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile)

# A Refusal's message is to follow the name.
Opened = tuple[str, Source | Refusal]


def _head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(4096)


def _is_workbook(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if "xl/workbook.xml" in names:
        return True
    for mark, kind in _OTHER_ZIPS.items():
        if mark in names:
            raise Refusal(f"is {kind}. {_SAVE_AS}")
    return False


@dataclass
class Opener:
    file: InputFile
    request: Request
    scratch: Path
    _unpacked: int = 0

    def sources(
        self,
        path: Path,
        name: str,
        inside: tuple[str, ...] = (),
    ) -> Iterator[Opened]:
        """One for a file, or one for each member of an archive."""
        is_gzip, is_zip = map(
            _head(path).startswith,
            (b"\x1f\x8b", b"PK\x03\x04"),
        )
        try:
            kind = None
            if is_gzip:
                kind = "gzip"
            elif is_zip and not _is_workbook(path):
                kind = "zip"
            if kind in inside:
                raise Refusal(
                    "is an archive inside another of its kind. Upload it unpacked.",
                )
            if kind == "gzip":
                yield from self.sources(
                    self._unpack(gzip.GzipFile(path)),
                    name,
                    (*inside, kind),
                )
            elif kind == "zip":
                for member, plain in self._members(path):
                    yield from self.sources(
                        plain,
                        f"{name}/{member}",
                        (*inside, kind),
                    )
            else:
                source = self._open(path, name)
                check_groups(source.layout, self.request)
                source.pieces = source.cut(self.request.piece_bytes)
                # Else the tasks share that work too.
                if len(source.pieces) == 1:
                    source.number_lines([source.count_lines(source.pieces[0])])
                yield name, source
        except _DAMAGED:
            kind = "gzip file" if is_gzip else "zip archive or workbook"
            yield (
                name,
                Refusal(f"is a damaged or cut-off {kind}. Upload it again."),
            )
        except Refusal as refusal:
            yield name, refusal

    def _new_path(self) -> Path:
        """Names from inside a file never become paths."""
        return self.scratch / uuid.uuid4().hex

    def _check_size(self, more: int) -> None:
        if self._unpacked + more > max(
            self.file.size * MAX_RATIO,
            MIN_UNPACKED_LIMIT,
        ):
            size = (
                f"over {MIN_UNPACKED_LIMIT >> 20} MiB and over {MAX_RATIO} times its"
                " size"
            )
            raise Refusal(
                f"unpacks to {size}, the limit. If it is sound, upload it as plain CSV.",
            )

    def _unpack(self, packed: IO[bytes] | gzip.GzipFile) -> Path:
        with packed, (target := self._new_path()).open("wb") as plain:
            while part := packed.read(1 << 22):
                self._check_size(len(part))
                self._unpacked += plain.write(part)
        return target

    def _members(self, path: Path) -> Iterator[tuple[str, Path]]:
        with zipfile.ZipFile(path) as archive:
            members = [
                m for m in archive.infolist() if not _LITTER.search(m.filename)
            ]
            if not 0 < (count := len(members)) <= MAX_MEMBERS:
                raise Refusal(
                    f"holds {count:,} files; an archive needs 1 to {MAX_MEMBERS:,}.",
                )
            if any(
                m.flag_bits & 1 or m.compress_type not in _PACKINGS
                for m in members
            ):
                raise Refusal(
                    "is encrypted, or packed in an unusual way. Upload it unpacked.",
                )
            self._check_size(sum(member.file_size for member in members))
            names: set[str] = set()
            for number, member in enumerate(members, 1):
                own = member.filename + (
                    f" (member {number})" if member.filename in names else ""
                )
                names.add(own)
                yield own, self._unpack(archive.open(member))

    def _open(self, path: Path, name: str) -> Source:
        file = self.file
        rules = self.request.rules
        head = _head(path)
        if head.startswith(b"PAR1\x15"):
            return open_parquet(file, name, path, rules)
        if head.startswith((b"\xd0\xcf\x11\xe0", b"PK\x03\x04")):
            return self._workbook(path, name, is_zipped=head.startswith(b"PK"))
        for pattern, kind in _OTHER_FORMATS.items():
            if re.match(pattern, head):
                titles = re.findall(
                    "(?i)<title>([^<]+)",
                    head.decode("ascii", "replace"),
                )[:1]
                raise Refusal(
                    f"is {kind}{f' titled {listed(titles)}' * len(titles)}. {_SAVE_AS}",
                )
        if not (
            _JSON.match(head)
            or codecs.lookup(rules.encoding).name.startswith("utf-8")
        ):
            path = self._as_utf8(path)
        if _JSON.match(_head(path)):
            return open_json(file, name, path, self._new_path(), rules)
        return open_csv(file, name, path, rules)

    def _as_utf8(self, path: Path) -> Path:
        target = self._new_path()
        encoding = self.request.rules.encoding
        with (
            path.open(encoding=encoding, newline="") as text,
            target.open("wb") as copy,
        ):
            try:
                copy.writelines(
                    part.encode()
                    for part in iter(lambda: text.read(1 << 22), "")
                )
            except UnicodeError:
                raise Refusal(fates.undecodable(encoding)) from None
        return target

    def _workbook(self, path: Path, name: str, *, is_zipped: bool) -> Source:
        rules = self.request.rules
        target = self._new_path()
        if is_zipped:
            with zipfile.ZipFile(path) as archive:
                self._check_size(
                    sum(member.file_size for member in archive.infolist()),
                )
        try:
            sheets = xlsx_sheets(path) if is_zipped else xls_sheets(path)
            sheet = workbooks.copy_sheet(
                sheets,
                target,
                self.file.folder_values,
                rules,
            )
        except Exception as error:
            # The libraries raise whatever a damaged file leads them to.
            is_outside = isinstance(error, ImportError | MemoryError)
            if (
                is_outside
                or isinstance(error, Refusal)
                or getattr(error, "errno", None)
            ):
                raise
            kind = "a damaged or encrypted workbook, or another Office file"
            raise Refusal(f"is {kind}. {_SAVE_AS}") from None
        return open_csv(
            self.file,
            name,
            target,
            rules,
            f"workbook, sheet '{shorten(sheet)}'",
        )
