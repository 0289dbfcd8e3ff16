import asyncio
import contextlib
import queue

from .._fake.release import record

Logprob = record("Logprob", kw_only=False)
CompletionOutput = record("CompletionOutput", kw_only=False)


class RequestOutput:
    """A response changes it only when its reader takes that response."""

    def __init__(self, executor, prompt, params, disaggregated_params):
        self.sampling_params = params
        self.prompt_token_ids = prompt
        self.outputs = [CompletionOutput(index) for index in range(params.n)]
        self.disaggregated_params = disaggregated_params
        self.cached_tokens = 0
        self.metrics_dict = {}
        self.finished = False
        self._executor = executor
        try:
            self._loop, self._responses = asyncio.get_running_loop(), asyncio.Queue()
        except RuntimeError:
            self._loop, self._responses = None, queue.Queue()

    def abort(self):
        self._executor.abort(self)

    def result(self, timeout=None):
        assert self._loop is None, "result() would block the event loop"
        while not self.finished:
            self._apply(self._responses.get(timeout=timeout))
        return self

    async def aresult(self):
        async for _ in self:
            pass
        return self

    def __await__(self):
        return self.aresult().__await__()

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        assert self._loop, "The asyncio event loop was not present during initialization"
        self._apply(await self._responses.get())
        return self

    def _put(self, response):
        if self._loop is None:
            self._responses.put(response)
        else:
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._responses.put_nowait, response)

    def _apply(self, response):
        if isinstance(response, Exception):
            self.finished = True
            raise response
        output = self.outputs[response.index]
        output.token_ids += response.token_ids
        output.logprobs += response.logprobs
        output.prompt_logprobs = response.prompt_logprobs or output.prompt_logprobs
        output.finish_reason = response.finish_reason
        output.request_perf_metrics = response.perf_metrics
        self.disaggregated_params = response.handoff or self.disaggregated_params
        output.disaggregated_params = self.disaggregated_params
        self.cached_tokens = response.cached_tokens
        self.finished = all(each.finish_reason for each in self.outputs)
        if response.logprobs_must_match:
            assert len(output.logprobs) == len(output.token_ids), "logprobs length != output.length"
        if response.stop_word is not None:
            output.stop_reason = response.stop_word
            if not self.sampling_params.include_stop_str_in_output:
                del output.token_ids[-1:], output.logprobs[-1:]
        if self.finished and response.perf_metrics is not None:
            self.metrics_dict = {"finished_reason": output.finish_reason}
