"""With this folder on PYTHONPATH, a worker can be lost just after an answer's last output.

That strikes a request whose `seed` is 4242 and whose prompt repeats one token, which the prompt of
Dynamo's retry does not.
"""

import sys

if "worker" in sys.orig_argv:
    import asyncio

    from dynamo.llm.exceptions import Disconnected

    from baton.worker.serving.handlers import Handler

    stream = Handler._stream

    async def lost_at_the_end(self, request, original, body, context):
        async for output in stream(self, request, original, body, context):
            yield output
        if request.sampling.seed == 4242 and set(request.prompt) == set(request.prompt[:1]):
            await asyncio.sleep(0.1)
            raise Disconnected("lost before the end of the stream")

    Handler._stream = lost_at_the_end
