"""What the console's tests do in the browser."""

import base64
import csv
import io

import numpy as np
from PIL import Image

KEY = "the-admins-key"
HOSTILE = "\"'><img src=x onerror=alert(1)><b id=injected>&amp;?#%"


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def visit(page, view):
    page.get_by_role("link", name=view, exact=True).click()
    (shown := page.locator(f"#{view.lower()}-view")).wait_for()
    return shown


def drop(page, *paths):
    """Drags files and folders from the desktop on to the page."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 300, "data": data})


def upload(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def pixels_of(canvas):
    url = canvas.evaluate("canvas => canvas.toDataURL()")
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB"))


def saved(page, button):
    """The rows of the table that a button downloads."""
    with page.expect_download() as download:
        button.click()
    with download.value.path().open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
