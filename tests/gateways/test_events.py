from types import SimpleNamespace

from baton.gateways.frontend_client import whole_events


async def test_keep_alive_comments_are_no_events():
    async def iter_any():
        for data in (b":\n\n", b"data: a\n\n:\n", b"\ndata: b\n\n"):
            yield data

    batches = [each async for each in whole_events(SimpleNamespace(iter_any=iter_any))]
    assert batches == [[b"data: a"], [b"data: b"]]
