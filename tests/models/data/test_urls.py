"""Keys that fsspec would misread, and a store that fails midway."""

import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from pcir.data import open_data, read_row
from pcir.data.urls import Url
from pcir.imaging.decode import ReadFailure


def png():
    buffer = io.BytesIO()
    Image.fromarray(np.full((32, 32, 3), 7, np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()


def test_a_key_may_hold_two_colons():
    files = {"run::1/a::b.png": png(), "run::1/m.csv": b"path\na::b.png\n"}
    for name, content in files.items():
        with Url(f"memory://colons/{name}").store() as (store, path):
            store.pipe_file(path, content)
    for data in ("", "/run::1/m.csv", "/run::1/a::b.png"):
        (row,) = open_data(f"memory://colons{data}", labels=False)
        assert row.path.endswith("a::b.png")
        assert (read_row(row, 32).pixels == 7).all()


class Store(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(self.path[1:4]))
        self.send_header("Content-Length", str(len(png())))
        self.end_headers()
        self.wfile.write(png())


def test_only_a_missing_object_is_a_rejected_patch(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{code}.png" for code in (200, 404, 503)]
        (tmp_path / "m.csv").write_text("\n".join(["path", *urls]))
        there, missing, failing = open_data(tmp_path / "m.csv")
        try:
            assert (read_row(there, 32).pixels == 7).all()
            assert str(read_row(missing, 32)) == "no such file"
            with pytest.raises(ReadFailure, match=r"503\.png.*Check the connection"):
                read_row(failing, 32)
        finally:
            server.shutdown()
