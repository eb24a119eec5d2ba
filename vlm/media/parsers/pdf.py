"""PDFs, read by PDFium. Pages are numbered from 1."""

import math
import os
import re
from typing import BinaryIO

import pypdfium2 as pdfium
import pypdfium2.raw as raw
from PIL import Image

from vlm.errors import RequestError
from vlm.media.pages import selected

_OVERSAMPLING = 1.5  # PDFium moves glyphs to whole pixels, which would spoil small print
_TAIL_BYTES = 2**20
_OBJECT = re.compile(rb"\d\s+\d+\s+obj\b")
_LOST_BYTE = "\N{REPLACEMENT CHARACTER}".encode()

# PDFium tells of a portfolio only through a callback, as it opens the file.
_unsupported: set[int] = set()
(_handler := pdfium.PdfUnspHandler()).setup(add_default=False)
_handler.handlers["note"] = _unsupported.add


class _Document(pdfium.PdfDocument):
    def get_formtype(self) -> int:
        """Splitting or merging often drops a file's form and keeps its fields, which are drawn only if it has one."""
        return super().get_formtype() or raw.FORMTYPE_ACRO_FORM


def sizes(file: BinaryIO, selection: str | None, most: int) -> tuple[int, list[tuple[float, float]]]:
    """The page count, and unless over `most` are selected, their sizes as shown: cropped and rotated."""
    _refuse_if_cut_off(file)
    with _open(file) as document:
        numbers = selected(selection, len(document))
        return len(document), [document.get_page_size(number - 1) for number in numbers] if len(numbers) <= most else []


def render(file: BinaryIO, number: int, width: int, height: int) -> bytes:
    """RGB pixels, on white, with annotations and the values in form fields."""
    size, width, height = (width, height), math.ceil(width * _OVERSAMPLING), math.ceil(height * _OVERSAMPLING)
    with _open(file) as document:
        document.init_forms()
        page = document[number - 1]
        bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR, rev_byteorder=True)
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
        # PdfPage.render takes a scale, and so cannot be given an exact size.
        drawing = (bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER)
        raw.FPDF_RenderPageBitmap(*drawing)
        raw.FPDF_RemoveFormFieldHighlight(document.formenv)
        raw.FPDF_FFLDraw(document.formenv, *drawing)
        return bitmap.to_pil().resize(size, Image.Resampling.BICUBIC).tobytes()


def text(file: BinaryIO, numbers: list[int], most: int) -> str:
    """Up to `most` characters of these pages' text layers, with lines joined as a model would write them."""
    words: list[str] = []
    with _open(file) as document:
        for number in numbers:
            if sum(map(len, words)) >= most:
                break
            page = document[number - 1]
            # PDFium marks a hyphen that it takes for a line break's with one of these.
            words += re.sub("[\x02\ufffe]", "", page.get_textpage().get_text_range()).split()
            page.close()
    return " ".join(words)[:most]


def _open(file: BinaryIO) -> pdfium.PdfDocument:
    _unsupported.clear()
    file.seek(0)
    was_text = _LOST_BYTE in file.read(1024)
    try:
        document = _Document(file)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise RequestError("the PDF is encrypted; save a copy without its password") from None
        if error.err_code == raw.FPDF_ERR_SUCCESS:
            raise RequestError("the PDF is empty: it has no pages") from None
        raise
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:  # its only page would say "Please wait..."
        raise RequestError("the PDF is a dynamic XFA form, which cannot be drawn; print it to a plain PDF")
    if raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in _unsupported:  # its only page is a cover
        raise RequestError("the PDF is a portfolio of other files, which are not read; extract them")
    if was_text and not raw.FPDF_DocumentHasValidCrossReferenceTable(document):  # its pages would be blank
        raise RequestError("the PDF is corrupt: it was read or saved as text; pass its bytes unchanged")
    return document


def _refuse_if_cut_off(file: BinaryIO) -> None:
    """PDFium would mend such a file, and draw the pages that it has lost as blank ones."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    _, last_index, rest = file.read().rpartition(b"startxref")
    if not last_index or _OBJECT.search(rest):
        raise RequestError("the PDF is cut off: its end is missing")
