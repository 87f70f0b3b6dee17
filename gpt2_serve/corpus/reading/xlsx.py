"""Reads the cells of an .xlsx workbook, with openpyxl's parser of rows.

Its `load_workbook` refuses a file for any flaw in a style, and its streaming sheet has no merges.
"""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from xml.etree.ElementTree import Element, fromstring, iterparse

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils import range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, ROW_TAG, WorkSheetParser
from openpyxl.xml.constants import REL_NS, SHEET_MAIN_NS

from gpt2_serve.corpus.reading.sheets import (
    OF_A_LOCALE,
    UNSAVED,
    Cell,
    Merged,
    Sheet,
    error_fault,
    format_fault,
)

_MAIN = f"{{{SHEET_MAIN_NS}}}"
_STRICT = re.compile(rb'"http://purl\.oclc\.org/ooxml/(\w+)/')


def xlsx_sheets(archive: zipfile.ZipFile) -> list[Sheet]:
    if _STRICT.search(archive.read("_rels/.rels")):
        archive = _transitional(archive)
    path = dict(_related(archive, "").values())["officeDocument"]
    if not path.endswith(".xml") or (book := fromstring(archive.read(path))).tag != f"{_MAIN}workbook":
        raise ValueError("it is a document of another kind, or in the binary format .xlsb")
    related = _related(archive, path)
    shared = {kind: part for kind, part in related.values() if part in archive.namelist()}
    strings = list(_strings(archive, shared["sharedStrings"])) if "sharedStrings" in shared else []
    formats = _formats(fromstring(archive.read(shared["styles"]))) if "styles" in shared else {}
    from_1904 = any(each.get("date1904") in ("1", "true") for each in book.iter(f"{_MAIN}workbookPr"))
    sheets = []
    for sheet in book.iter(f"{_MAIN}sheet"):
        kind, part = related.get(sheet.get(f"{{{REL_NS}}}id", ""), ("", ""))
        if kind == "worksheet":  # and not a chart
            read = partial(_cells, archive, part, strings, formats, from_1904)
            sheets.append(Sheet(sheet.get("name", ""), sheet.get("state", "visible") == "visible", read))
    return sheets


def _transitional(strict: zipfile.ZipFile) -> zipfile.ZipFile:
    """Excel's Strict Open XML has the same cells under other namespaces, which openpyxl does not know."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        for name in strict.namelist():
            content = _STRICT.sub(rb'"http://schemas.openxmlformats.org/\1/2006/', strict.read(name))
            copy.writestr(name, content)
    return zipfile.ZipFile(file)


def _related(archive: zipfile.ZipFile, path: str) -> dict[str, tuple[str, str]]:
    """Returns the kind and the path of each part that a part refers to, by id."""
    folder, name = posixpath.split(path)
    return {
        each.attrib["Id"]: (
            posixpath.basename(each.attrib["Type"]),
            posixpath.normpath(posixpath.join(folder, each.attrib["Target"])).lstrip("/"),
        )
        for each in fromstring(archive.read(posixpath.join(folder, "_rels", f"{name}.rels")))
    }


def _strings(archive: zipfile.ZipFile, path: str) -> Iterator[str]:
    """Yields the shared texts, still escaped, and without the phonetic guides of Japanese ones."""
    with archive.open(path) as source:
        for _, element in iterparse(source):
            if element.tag == f"{_MAIN}si":
                runs = (element, *element.findall(f"{_MAIN}r"))
                yield "".join(run.findtext(f"{_MAIN}t", "") for run in runs)
                element.clear()


def _formats(styles: Element) -> dict[int, str]:
    """Returns the number format of each style."""
    own = styles.iterfind(f"{_MAIN}numFmts/*")
    codes = BUILTIN_FORMATS | {int(each.attrib["numFmtId"]): each.get("formatCode", "") for each in own}
    used = (int(each.get("numFmtId", 0)) for each in styles.iterfind(f"{_MAIN}cellXfs/*"))
    return {style: codes.get(number, OF_A_LOCALE) for style, number in enumerate(used)}


def _cells(
    archive: zipfile.ZipFile, path: str, strings: list[str], formats: dict[int, str], from_1904: bool
) -> Iterator[Cell | Merged]:
    dates = {style for style, code in formats.items() if is_date_format(code)}
    durations = {style for style, code in formats.items() if is_timedelta_format(code)}
    with archive.open(path) as source:
        parser = WorkSheetParser(
            source, strings, True, MAC_EPOCH if from_1904 else WINDOWS_EPOCH, dates, durations
        )
        for _, element in iterparse(source):
            if element.tag == ROW_TAG:
                for stored, cell in zip(element, parser.parse_row(element)[1], strict=True):
                    value, kind, fault = cell["value"], cell["data_type"], None
                    if value is None:
                        fault = UNSAVED if kind == "n" and stored.find(FORMULA_TAG) is not None else None
                    elif kind == "n":
                        fault = format_fault(value, formats.get(cell["style_id"], ""))
                    elif kind == "e":
                        fault = error_fault(value)
                    elif kind == "s":
                        value = unescape(value)
                    if value is not None or fault:
                        yield Cell(cell["row"] - 1, cell["column"] - 1, value, fault)
                element.clear()
            elif element.tag == f"{_MAIN}mergeCell":
                left, top, right, bottom = range_boundaries(element.get("ref"))
                yield Merged(range(top - 1, bottom), range(left - 1, right))
