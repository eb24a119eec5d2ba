"""PDFs, TIFFs and HEIC photos as people save them. A page must be the image that a viewer shows."""

import base64
import io
import os
import random
import tarfile
import zipfile

import numpy as np
import pypdfium2
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin
from pypdf import PdfReader, PdfWriter
from pypdf.generic import DictionaryObject, NameObject, RectangleObject, TextStringObject
from reportlab.lib.colors import white

from tests.support.documents import LETTER, edited, heic, pdf, tiff
from tests.support.photos import noise, photo
from vlm import RequestError
from vlm.media import content, documents
from vlm.media.pages import PageSelection
from vlm.prompt import ChatInput, ContextLimit, RawInput

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
THREE_PAGES = pdf("One", "Two", "Three")


@pytest.fixture(scope="module")
def tokenize(tokenizing):
    return tokenizing()


def shown(tokenized):
    """What the model sees of each image. Pixtral takes them whole, at up to 128 pixels here."""
    tiles = (span.tile for span in tokenized.prompt.spans)
    return [Image.frombytes("RGB", (tile.width, tile.height), tile.pixels) for tile in tiles]


def corners(image):
    """Clockwise from the top left."""
    return [image.getpixel((image.width * x // 4, image.height * y // 4)) for x, y in ((1, 1), (3, 1), (3, 3), (1, 3))]


def quarters(canvas):
    """On a page of 400 by 200. The bottom left is not painted."""
    for colour, x, y in ((RED, 0, 100), (GREEN, 200, 100), (BLUE, 200, 0)):
        canvas.setFillColorRGB(*(level / 255 for level in colour))
        canvas.rect(x, y, 200, 100, stroke=0, fill=1)


def chat(builder, *parts, limit=8192):
    return builder.build(builder.render(ChatInput([{"role": "user", "content": list(parts)}])), ContextLimit(limit))


@pytest.mark.parametrize("turns", range(4))
def test_a_page_is_turned_as_it_says(tokenize, turns):
    data = edited(pdf(((400, 200), quarters)), lambda writer: writer.pages[0].rotate(90 * turns))
    [page] = shown(tokenize({"url": data}))
    colours = [RED, GREEN, BLUE, WHITE]
    assert page.size == ((64, 128) if turns % 2 else (128, 64))
    assert corners(page) == colours[-turns:] + colours[:-turns]


@pytest.mark.parametrize("inherited", [False, True])
def test_only_the_crop_box_is_shown(tokenize, inherited):
    def crop(writer):
        page = writer.pages[0]
        (page["/Parent"] if inherited else page)[NameObject("/CropBox")] = RectangleObject([300, 0, 400, 200])

    [page] = shown(tokenize({"url": edited(pdf(((400, 200), quarters)), crop)}))
    assert (page.size, corners(page)) == ((64, 128), [GREEN, GREEN, BLUE, BLUE])


def rewritten(*pages):
    """As a script that splits or merges files writes them: with nothing but their pages."""
    writer = PdfWriter()
    for page in pages:
        writer.add_page(page)
    writer.write(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("stores_appearance", [True, False])
def test_a_filled_form_shows_its_values(tokenize, stores_appearance):
    def field(canvas):
        canvas.acroForm.textfield(
            name="name", x=0, y=0, width=200, height=100, fontSize=80, fillColor=white, borderColor=white
        )

    def fill(writer):
        if stores_appearance:
            return writer.update_page_form_field_values(writer.pages[0], {"name": "WW"}, auto_regenerate=False)
        widget = writer.pages[0]["/Annots"][0].get_object()
        widget[NameObject("/V")] = TextStringObject("WW")
        del widget["/AP"]
        return writer.set_need_appearances_writer(True)

    blank = pdf(((200, 100), field))
    files = [blank, form := edited(blank, fill), rewritten(*PdfReader(io.BytesIO(form)).pages)]
    empty, filled, split = (np.asarray(page) for page in shown(tokenize(*({"url": file} for file in files))))
    assert (split < 100).mean() > 0.1
    assert (empty < 100).mean() == 0 and (filled < 100).mean() > 0.1
    assert tuple(filled[4, -5]) == WHITE  # the field is not highlighted


def test_pages_of_mixed_sizes_are_each_drawn_at_the_models_size(tokenize):
    sizes = [LETTER, (842, 595), (36, 72), (14400, 14400), (200, 3200)]
    pages = shown(tokenize({"url": pdf(*((size, quarters) for size in sizes))}))
    assert [page.size for page in pages] == [(112, 128), (128, 96), (64, 128), (128, 128), (16, 128)]


@pytest.mark.parametrize("model", ["tiny_pixtral", "tiny_idefics3"])
def test_a_tiff_gives_the_prompt_of_its_pages_as_separate_images(tokenizing, request, model):
    builder, pages = tokenizing(request.getfixturevalue(model)).builder, [noise(90, 40), noise(30, 70), noise(64, 64)]
    before, after = {"type": "image", "image": noise(20, 20)}, {"type": "text", "text": "What is in this picture?"}
    separate = chat(builder, before, *({"type": "image", "image": page} for page in pages), after)
    assert chat(builder, before, {"type": "image", "image": tiff(*pages)}, after) == separate


def test_every_way_to_give_a_pdf_gives_one_prompt(tokenizing, site, tmp_path):
    builder = tokenizing(allowed_media_domains=["127.0.0.1"], allowed_local_media_path=str(tmp_path)).builder
    (path := tmp_path / "a b.PDF").write_bytes(THREE_PAGES)
    bare = base64.b64encode(THREE_PAGES).decode()
    url = f"data:application/pdf;base64,{bare}"
    parts = [
        *({"type": "file", "file": {"file_data": data, "filename": "a.pdf"}} for data in (url, bare)),
        *({"type": "image_url", "image_url": {"url": each}} for each in (url, site.url(THREE_PAGES), path.as_uri())),
        *({"type": "image", "image": each} for each in (path, THREE_PAGES)),
    ]
    first, *others = (chat(builder, part) for part in parts)
    assert len({span.tile.key for span in first.spans}) == 3
    assert all(prompt == first for prompt in others)


def test_a_raw_prompt_needs_a_placeholder_for_each_page(tokenize):
    def build(text):
        rendered = tokenize.builder.render(RawInput({"prompt": text, "multi_modal_data": {"image": THREE_PAGES}}))
        return tokenize.builder.build(rendered, ContextLimit(8192))

    assert len(build("[IMG]" * 3).spans) == 3
    with pytest.raises(RequestError, match="for each image or page, but has 1 for 3"):
        build("[IMG]")


@pytest.mark.parametrize(
    ("pages", "indices"), [(np.int64(2), [1]), ("3, 1", [0, 2]), ("2-", [1, 2]), ("1–9,2", [0, 1, 2])]
)
def test_pages_selects(tokenize, pages, indices):
    every = shown(tokenize({"url": THREE_PAGES}))
    assert shown(tokenize({"url": THREE_PAGES, "pages": pages})) == [every[index] for index in indices]


@pytest.mark.parametrize(
    "pages", [0, -1, True, 1.5, "", "3-1", "1-0", "a", "1,,2", [1], "1," * 999 + "1", 10**5000], ids=type
)
def test_a_bad_selection_is_refused(tokenize, pages):
    with pytest.raises(RequestError, match=r"image_url\.pages must be page numbers from 1"):
        tokenize({"url": THREE_PAGES, "pages": pages})


def test_a_selection_is_the_union_of_its_ranges():
    rng = random.Random(0)
    for _ in range(200):
        ranges, count = [sorted(rng.choices(range(1, 20), k=2)) for _ in range(rng.randint(1, 4))], rng.randint(1, 20)
        selection = PageSelection.parse(",".join(f"{first}-{last}" for first, last in ranges))
        assert selection.within(count) == [n for n in range(1, count + 1) if any(a <= n <= b for a, b in ranges)]
        assert PageSelection.parse(str(selection)) == selection


@pytest.mark.parametrize(("source", "has"), [(THREE_PAGES, "3 pages"), (noise(9, 9), "1 page")], ids=["pdf", "image"])
def test_a_selection_of_no_page_is_refused(tokenize, source, has):
    with pytest.raises(RequestError, match=f"image_url: pages is '4-5', but the file has {has}$"):
        tokenize({"url": source, "pages": "4-5"})


def test_too_many_pages_are_refused_with_their_count_before_any_is_drawn(tokenizing, monkeypatch):
    monkeypatch.setattr(documents.Document, "draw", None)
    tokenize = tokenizing(limit_mm_per_prompt={"image": 3})
    with pytest.raises(RequestError, match=r"\[0\].image_url: too many images: 3 pages and 1 more, .* allows 3"):
        tokenize({"url": THREE_PAGES}, {"url": noise(9, 9)})
    with pytest.raises(RequestError, match="too many images: 1,000 pages, "):
        tokenize({"url": pdf(*["x"] * 1000)})
    with pytest.raises(RequestError, match=r"maximum context length is 100 .* 3 pages included"):
        chat(tokenize.builder, {"type": "image", "image": THREE_PAGES}, limit=100)


def test_a_page_that_was_seen_is_not_drawn_again(tokenizing):
    tokenize = tokenizing()
    assert len(tokenize({"url": THREE_PAGES, "pages": 2}).decode_seconds) == 1
    assert len(tokenize({"url": THREE_PAGES}).decode_seconds) == 2


@pytest.mark.parametrize("hashed_bytes", [0, 2**20])
def test_a_file_that_is_saved_again_is_read_again(tokenize, tmp_path, monkeypatch, hashed_bytes):
    monkeypatch.setattr(content, "_HASHED_FILE_BYTES", hashed_bytes)
    path, seen = tmp_path / "scan.tif", []
    for colour in (RED, BLUE):
        path.write_bytes(tiff(Image.new("RGB", (16, 16), colour)))
        os.utime(path, (1, 1))
        seen.append(shown(tokenize({"url": path}))[0].getpixel((0, 0)))
    assert seen == [RED, BLUE]


SAVED_PDFS = {
    "text before it": lambda data: b"\xef\xbb\xbfContent-Type: application/pdf\r\n\r\n" + data,
    "padding after it": lambda data: data + b"\0" * 5000 + b"<html>",
    "a spoilt comment": lambda data: data.replace(b"%\x93\x8c\x8b", "%\ufffd".encode(), 1),
    "no end marker": lambda data: data.removesuffix(b"%%EOF\n"),
    "a later revision": lambda data: edited(data, lambda w: w.add_metadata({"/Title": "B"}), incremental=True),
    "only an owner's password": lambda data: edited(data, lambda w: w.encrypt("", "owner", permissions_flag=0)),
}


@pytest.mark.parametrize("change", SAVED_PDFS.values(), ids=SAVED_PDFS)
def test_a_pdf_as_people_save_it_equals_a_clean_one(tokenize, change):
    assert change(THREE_PAGES) != THREE_PAGES
    assert tokenize({"url": change(THREE_PAGES)}).prompt == tokenize({"url": THREE_PAGES}).prompt


def as_portfolio(writer):
    writer.add_attachment("a.pdf", THREE_PAGES)
    writer.root_object[NameObject("/Collection")] = DictionaryObject()


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.pdf", THREE_PAGES)
    return file.getvalue()


BAD_FILES = {
    "password": (lambda: edited(THREE_PAGES, lambda writer: writer.encrypt("secret")), "the PDF is encrypted"),
    "half": (lambda: THREE_PAGES[: len(THREE_PAGES) // 2], "the PDF is cut off"),
    "half a revision": (lambda: THREE_PAGES + b"12 0 obj\n<< /Type /Pa", "the PDF is cut off"),
    "no bytes": (lambda: b"", "the file is empty"),
    "no pages": (rewritten, "the PDF is empty"),
    "read as text": (
        lambda: THREE_PAGES.decode(errors="replace").encode(),
        "the PDF is corrupt: it was read .* as text",
    ),
    "portfolio": (lambda: edited(pdf("Cover"), as_portfolio), "the PDF is a portfolio"),
    "zip": (zipped, "the data is not an image or a PDF"),
    "tar": (lambda: tarfile.TarInfo("a.pdf").tobuf() + THREE_PAGES, "the data is not an image or a PDF"),
    "noise": (lambda: b"%PDF-1.7 \x01\x02 startxref 5 %%EOF", "the PDF is corrupt"),
    "half a HEIC": (lambda: heic(noise(64, 64))[:1500], "the (HEIC|image) is corrupt or cut off"),
}


@pytest.mark.parametrize(("make", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(tokenize, make, cause):
    with pytest.raises(RequestError, match=rf"^messages\[0\]\.content\[0\]\.image_url: {cause}"):
        tokenize({"url": make()})


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_cut_off_tiff_never_loses_pages_in_silence(tokenize, compression):
    data = tiff(*(noise(16, 16, seed) for seed in range(3)), compression=compression)
    for share in (0.2, 0.67, 0.72, 0.9):  # in the first page, and at three places in the last
        with pytest.raises(RequestError, match="cut off"):
            tokenize({"url": data[: int(len(data) * share)]})


def test_a_file_part_that_names_a_stored_file_is_refused(tokenize):
    with pytest.raises(RequestError, match=r"file\.file_id is not supported"):
        chat(tokenize.builder, {"type": "file", "file": {"file_id": "file-1"}})


@pytest.mark.parametrize("compression", ["group3", "group4"])
def test_a_fax_equals_its_pages(tokenize, compression):
    pages = [photo(name).convert("1") for name in ("page", "camera")]
    separate = tokenize(*({"url": page} for page in pages)).prompt
    assert tokenize({"url": tiff(*pages, compression=compression)}).prompt == separate


def test_a_scan_in_fax_compression_inside_a_pdf_equals_the_scan(tokenize):
    scan = photo("camera").convert("1", dither=Image.Dither.NONE)
    scan.save(file := io.BytesIO(), "PDF")
    assert b"CCITTFaxDecode" in file.getvalue()
    page, image = (np.asarray(each, float) for each in shown(tokenize({"url": file.getvalue()}, {"url": scan})))
    assert np.abs(page - image).mean() < 8  # of 255, between two resizing filters


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_faxs_tall_pixels_become_square(tokenize, orientation):
    data = tiff(Image.new("1", (64, 32)), dpi=(204, 102), tiffinfo={ExifTags.Base.Orientation: orientation})
    assert [page.size for page in shown(tokenize({"url": data}))] == [(64, 64)]


@pytest.mark.parametrize(("kinds", "widths"), [((2, 1, 2), [64, 48]), ((1, 0, 0), [16, 48]), ((1, 1, 1), [64, 16, 48])])
def test_a_tiffs_thumbnail_is_not_a_page(tokenize, kinds, widths):
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for side, kind in zip((64, 16, 48), kinds, strict=True):
            noise(side, side).save(writer, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: kind})
            writer.newFrame()
        data = file.getvalue()
    assert [page.width for page in shown(tokenize({"url": data}))] == widths


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_whose_zero_is_white(tokenize, dtype):
    tifffile.imwrite(file := io.BytesIO(), np.zeros((16, 16), dtype), photometric="miniswhite")
    assert corners(shown(tokenize({"url": file.getvalue()}))[0]) == [WHITE] * 4


def test_a_tiff_that_pillow_opened_is_one_page_with_a_warning(tokenize):
    with pytest.warns(UserWarning, match="one page of its TIFF"):
        assert len(shown(tokenize({"url": Image.open(io.BytesIO(tiff(noise(16, 16), noise(16, 16))))}))) == 1


def test_a_page_over_the_pixel_limit_is_refused_from_its_header(tokenize):
    data = tiff(Image.new("1", (9, 9)), Image.new("1", (9000, 9000)), compression="group4")
    with pytest.raises(RequestError, match="page 2 of 2: the image is 9000x9000"):
        tokenize({"url": data})


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_a_heic_photo_is_upright(tokenize, orientation):
    stored = photo("chelsea").resize((128, 96))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    data = heic(stored, exif=stored.getexif().tobytes(), quality=-1, chroma=444)
    [seen], upright = shown(tokenize({"url": data})), ImageOps.exif_transpose(stored)
    assert seen.size == upright.size
    assert np.abs(np.asarray(seen, int) - np.asarray(upright)).max() <= 2  # the rounding to YCbCr and back


def test_a_page_is_the_picture_that_docling_would_send():
    """Docling draws at half as much again as 144 dots an inch, and shrinks that."""
    theirs = pypdfium2.PdfDocument(THREE_PAGES)[1].render(scale=3).to_pil().resize((1224, 1584))
    assert Image.open(io.BytesIO(documents.page_as_png(THREE_PAGES, 2)[0])).tobytes() == theirs.tobytes()


def test_a_page_for_a_server_has_its_text_with_lines_joined():
    png, text = documents.page_as_png(pdf("One", "A hyphen-\nated word, and\nwell-known ones"), 2)
    assert (Image.open(io.BytesIO(png)).size, text) == ((1224, 1584), "A hyphenated word, and well-known ones")
