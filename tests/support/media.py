"""Image files, and a loopback server that hands them out."""

import base64
import contextlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from baton.media.rules import MIB, MediaRules

RULES = MediaRules(
    max_images=3,
    max_file_bytes=MIB,
    max_pixels=10**6,
    seconds=10,
    local_folder=None,
    allow_private=False,
)


def file_of(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain(colour, size=(8, 8)):
    return file_of(Image.new("RGB", size, colour))


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def parts(text, *urls):
    """A chat message's content."""
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [*images, {"type": "text", "text": text}]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if "Range" in self.headers:  # Dynamo's frontend, after an image's size
            self.server.probed.append(self.path)
            self.begin(416)
            return
        self.server.asked.append(self.path)
        page = self.server.pages.get(self.path)
        with contextlib.suppress(ConnectionError):
            if callable(page):
                page(self)
            elif isinstance(page, str):
                self.begin(302, {"Location": page})
            else:
                self.begin(404 if page is None else 200, {"Content-Length": len(page or b"")})
                self.wfile.write(page or b"")

    def begin(self, status=200, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def file_server(host="127.0.0.1"):
    """Its `pages` map a path to bytes, to where it redirects, or to a function of the handler."""
    with ThreadingHTTPServer((host, 0), _Handler) as server:
        server.pages, server.asked, server.probed = {}, [], []
        server.url = f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
