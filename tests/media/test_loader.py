"""Every URL here leads to a server or a file of the test's own."""

import base64
import hashlib
import os
import time
from dataclasses import replace
from urllib.parse import quote

import pytest

from baton.media.download import MAX_REDIRECTS, download
from baton.media.loader import check_images, read_images
from baton.media.rules import MIB, ByteBudget, MediaError
from tests.support.media import RULES, data_url, file_server, plain

PNG = plain("red")


@pytest.fixture
def server():
    with file_server() as running:
        running.pages["/a.png"] = PNG
        yield running


async def read(*urls, **changes):
    rules = replace(RULES, **changes)
    images = await read_images(urls, rules)
    await check_images(images, rules)
    assert all(image.digest == hashlib.sha256(image.data).digest() for image in images)
    return [image.data for image in images]


async def refusal(*urls, **changes):
    with pytest.raises(MediaError) as caught:
        await read(*urls, **changes)
    return str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        data_url(PNG),
        "DATA:text/plain;charset=x;BASE64," + base64.encodebytes(PNG).decode(),
        "data:;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        "data:;base64," + quote(base64.b64encode(PNG), safe=""),
        "data:image/png," + quote(PNG),
    ],
    ids=["plain", "lines", "url-safe", "escaped", "bytes"],
)
async def test_data_urls(url):
    assert await read(url, max_file_bytes=len(PNG)) == [PNG]
    assert "--max-file-size-mb" in await refusal(url, max_file_bytes=len(PNG) - 1)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,*é", "not valid base64"),
        ("data:image/png;base64,", "not a PNG"),
        ("data:image/svg+xml,<svg/>", "not a PNG"),
        ("blob:a", "must start with"),
        ("a.png", "must start with"),
        ("http://", "malformed"),
        ("file:a.png", "--allowed-local-media-path"),
    ],
)
async def test_a_refusal_names_the_image_and_the_cause(url, cause):
    message = await refusal(data_url(PNG), url)
    assert message.startswith("image 2 ") and cause in message


async def test_images_are_counted_before_any_is_fetched(server):
    message = await refusal(*[f"{server.url}/a.png"] * 4, allow_private=True)
    assert "has 4 images, and the limit is 3" in message
    assert server.asked == []


def test_a_request_has_one_allowance_for_all_its_files():
    budget = ByteBudget(10, 15)
    budget.append(bytearray(), bytes(10))
    with pytest.raises(MediaError, match="together"):
        budget.append(bytearray(), bytes(6))


async def test_local_files_stay_within_their_folder(tmp_path):
    for name in ("media", "media-private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a b.png").write_bytes(PNG)
    folder = tmp_path / "media"
    (tmp_path / "link").symlink_to(folder)
    (folder / "in.png").symlink_to("a b.png")
    (folder / "out.png").symlink_to("../media-private/a b.png")
    (folder / "out").symlink_to("../media-private")
    os.mkfifo(folder / "pipe")
    for name in ("a%20b.png", "in.png", "../media/in.png"):
        assert await read(f"file://{folder}/{name}", local_folder=tmp_path / "link") == [PNG]
    outside = ("out.png", "out/a%20b.png", "%2e%2e/media-private/a%20b.png", "../nothing.png")
    causes = dict.fromkeys(outside, "outside the folder")
    causes |= {"pipe": "regular file", "": "regular file", "gone": "No such", "%00": "malformed"}
    for name, cause in causes.items():
        assert cause in await refusal(f"file://{folder}/{name}", local_folder=folder), name
    url = f"file://{folder}/in.png"
    assert "--allowed-local-media-path" in await refusal(url)
    assert "--max-file-size-mb" in await refusal(url, local_folder=folder, max_file_bytes=9)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "0x7f000001"])
async def test_loopback_is_refused_before_any_request(server, host):
    assert "a loopback address" in await refusal(f"http://{host}:{server.server_port}/a.png")
    assert server.asked == []


async def test_the_flag_allows_it_and_the_order_is_kept(server):
    server.pages |= {"/b.png": plain("blue"), "/moved": "/b.png"}
    urls = (f"{server.url}/moved", data_url(PNG), f"{server.url}/a.png")
    assert await read(*urls, allow_private=True) == [plain("blue"), PNG, PNG]


async def test_the_rule_sees_each_redirect(server):
    with file_server("127.0.0.2") as inner:
        inner.pages["/a.png"] = PNG
        server.pages |= {"/first": "/second", "/second": f"{inner.url}/a.png"}
        url = f"{server.url}/first"
        with pytest.raises(MediaError, match="a private address"):
            await download(url, ByteBudget(MIB), {"127.0.0.2": "private"}.get)
        assert (server.asked, inner.asked) == (["/first", "/second"], [])
        assert await download(url, ByteBudget(MIB), {}.get) == PNG


async def test_a_proxy_in_the_environment_is_not_used(server, monkeypatch):
    with file_server() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert await read(f"{server.url}/a.png", allow_private=True) == [PNG]
        assert proxy.asked == []


async def test_redirects_have_a_limit(server):
    server.pages |= {f"/{n + 1}": f"/{n}" for n in range(MAX_REDIRECTS + 1)} | {"/0": PNG}
    assert await read(f"{server.url}/{MAX_REDIRECTS}", allow_private=True) == [PNG]
    assert "more than 5" in await refusal(f"{server.url}/{MAX_REDIRECTS + 1}", allow_private=True)


def endless(handler):
    handler.begin()
    while True:
        handler.wfile.write(bytes(2**16))


def dripping(handler):
    handler.begin()
    while True:
        handler.wfile.write(b"x")
        time.sleep(0.02)


def slow_redirect(handler):
    time.sleep(0.2)
    handler.begin(302, {"Location": handler.path})


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (None, "status 404"),
        (b"<html>", "not a PNG"),
        ("file:a.png", "not an http or https URL"),
        (endless, "larger than 1 MiB"),
        (lambda handler: handler.begin(200, {"Content-Length": 2**40}), "larger than 1 MiB"),
        (lambda handler: handler.begin(200, {"Content-Length": 9}), "incomplete"),
        (lambda handler: handler.wfile.write(b"a secret\r\n"), "not HTTP"),
        (dripping, "within 0.5 s"),
        (slow_redirect, "within 0.5 s"),
    ],
)
async def test_a_bad_answer_is_named_and_not_quoted(server, page, cause):
    server.pages["/x?secret"] = page
    seconds = 0.5 if "within" in cause else 10
    message = await refusal(f"{server.url}/x?secret", allow_private=True, seconds=seconds)
    assert cause in message and "secret" not in message


async def test_https_to_a_server_without_tls_is_named(server):
    assert "TLS" in await refusal(server.url.replace("http", "https"), allow_private=True)
