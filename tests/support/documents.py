"""PDFs, TIFFs and HEIC photos, written by libraries other than those that read them."""

import io

import pillow_heif
from pypdf import PdfWriter
from reportlab.pdfgen.canvas import Canvas

LETTER = (612, 792)


def pdf(*pages, **options):
    """A page is its text, or its size and a function that draws on a reportlab canvas."""
    canvas = Canvas(file := io.BytesIO(), invariant=True, **options)
    for page in pages:
        size, draw = (LETTER, lambda canvas, text=page: write(canvas, text)) if isinstance(page, str) else page
        canvas.setPageSize(size)
        draw(canvas)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def write(canvas, text, size=18):
    lines = canvas.beginText(50, 720)
    lines.setFont("Helvetica", size)
    lines.textLines(text)
    canvas.drawText(lines)


def edited(data, change, **options):
    """`change` is given a pypdf writer that holds the file."""
    change(writer := PdfWriter(io.BytesIO(data), **options))
    writer.write(file := io.BytesIO())
    return file.getvalue()


def tiff(first, *others, **options):
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others, **options)
    return file.getvalue()


def heic(image, **options):
    pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(file := io.BytesIO(), **options)
    return file.getvalue()
