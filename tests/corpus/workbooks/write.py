"""Writes one workbook as LibreOffice saves it in each format: python write.py FOLDER"""

import datetime
import subprocess
import sys
import tempfile
from pathlib import Path

import openpyxl
from openpyxl.comments import Comment

ROWS = [
    ["context", "word", "other"],
    ["She takes her coffee with cream and", "sugar", 1],
    [None, "socks", 2.5],
    ["=NA()", "tea", "=1/0"],
    ["It rose by", 0.1, 0.25],
    ["It cost", 1000, datetime.date(2020, 1, 2)],
    ["It was", 1984, datetime.datetime(2020, 1, 2, 3, 4)],
    ["It is", True, datetime.time(5, 6)],
    ["Two\nlines,   wide", 3.5, datetime.timedelta(hours=30)],
    ['=""', '="a"&"b"', "x"],
    ["One cell", None, "x"],
]


def workbook():
    book = openpyxl.Workbook()
    sheet, hidden = book.active, book.create_sheet("old")
    for row in ROWS:
        sheet.append(row)
    sheet.merge_cells("A2:A3")
    sheet.merge_cells("A11:B11")
    for cell, code in {"B5": "0%", "C5": "0%", "B6": "#,##0"}.items():
        sheet[cell].number_format = code
    sheet["B2"].comment = Comment("Not a word", "")
    hidden.append(["context", "word"])
    hidden.append(["Not", "read"])
    hidden.sheet_state = "hidden"
    return book


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        workbook().save(path := Path(folder, "cloze.xlsx"))
        for ending in ("ods", "xls", "xlsx"):
            subprocess.run(["soffice", "--convert-to", ending, "--outdir", sys.argv[1], path], check=True)
