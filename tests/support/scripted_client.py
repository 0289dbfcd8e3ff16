"""An engine client whose engine is the test: it shows each command and emits what it is told to."""

import asyncio

from baton.contract import EngineClient, EngineInfo, Layout, OutputBatch

LAYOUT = Layout("scripted", "model", "float32", block_size=4)
INFO = EngineInfo(
    LAYOUT,
    "cpu",
    vocab_size=100,
    max_seq_len=64,
    max_batch_size=8,
    max_num_tokens=32,
    num_blocks=20,
)


class ScriptedClient(EngineClient):
    def __init__(self, info=INFO):
        super().__init__()
        self.info = info
        self.commands = asyncio.Queue()

    async def next_command(self):
        return await asyncio.wait_for(self.commands.get(), 10)

    def emit(self, *frames, **batch):
        self._receive(OutputBatch(frames, **batch))

    def _send(self, command):
        self.commands.put_nowait(command)

    async def _launch(self, spec):
        self._receive(self.info)

    async def _join(self):
        pass
