import io

import pytest
from PIL import Image

from executor import CodeTool
from executor.integrations import vision
from executor.integrations.pictures import UnfitError, fit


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


def test_a_vision_model_gets_only_pictures_that_its_api_takes(client):
    code = """
import PIL.Image
class Damaged:
    def _repr_png_(self): return b'\\x89PNG\\r\\n\\x1a\\n and no more'
display(PIL.Image.new('RGB', (9000, 90)), Damaged())
"""
    with CodeTool(client) as tool:
        text, [wide] = vision.shown(tool.call({"code": code}))
        assert Image.open(io.BytesIO(wide.data)).width <= 1568
        assert "plot-2.png is not attached" in text
        assert vision.shown(tool.call("{}"))[1] == []
