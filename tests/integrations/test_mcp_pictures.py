import io

import pytest
from PIL import Image

from executor.integrations.mcp.pictures import UnfitError, fit


def encoded(mode, size, colour=0, kind="PNG", **options):
    Image.new(mode, size, colour).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


async def test_a_small_picture_is_passed_on_under_its_true_type():
    data = encoded("RGB", (20, 20), kind="JPEG")
    picture = await fit(data, 10_000)
    assert (picture.data, picture.mime_type) == (data, "image/jpeg")


@pytest.mark.parametrize(
    ("mode", "colour", "grey"),
    [("RGBA", (0, 0, 0, 0), 255), ("I;16", 0x8000, 128), ("1", 0, 0), ("LA", (64, 255), 64)],
)
async def test_a_scaled_picture_looks_the_same(mode, colour, grey):
    picture = await fit(encoded(mode, (9000, 2), colour), 10_000)
    image = Image.open(io.BytesIO(picture.data))
    assert (image.size, image.getpixel((9, 0))) == ((1568, 1), (grey,) * 3)


async def test_a_hostile_picture_is_refused():
    progressive = encoded("L", (64, 64), kind="JPEG", progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    for data, cause in [
        (encoded("1", (7000, 7000)), "pixels"),
        (progressive[:-2] + last_scan * 1000 + progressive[-2:], "not a readable"),
        (encoded("RGB", (500, 500))[:200], "not a readable"),
        (encoded("RGB", (5, 5), kind="TIFF"), "not a readable"),
        (b"", "not a readable"),
    ]:
        with pytest.raises(UnfitError, match=cause):
            await fit(data, 100_000)
