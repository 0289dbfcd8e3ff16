"""Ends an answer at the stop string that is complete first. Pure.

When one token completes several, the frontend takes the first of the request's list.
"""

from baton.gateways.chunks.mender import Chunk, Mender
from baton.gateways.fields.body import Fields


def stop_mender(fields: Fields) -> Mender | None:
    """It has the frontend name the string that it took, and so changes the request."""
    stops = fields.get("stop")
    if not (isinstance(stops, list) and len(stops) > 1 and all(isinstance(s, str) for s in stops)):
        return None
    is_stream = fields.get("stream") is True
    if fields.get("min_tokens") and not is_stream:  # the text may rightly hold a stop string
        return None
    keeps_stop = fields.get("include_stop_str_in_output") is True
    wants_reason = "stop_reason" in fields.nvext("extra_fields")
    if not wants_reason:
        fields.extend_nvext("extra_fields", "stop_reason")

    def mend(chunk: Chunk) -> None:
        nvext = chunk.get("nvext") or {}
        taken = nvext.get("stop_reason")
        # A whole answer names the string of only one choice.
        hidden = taken if len(chunk["choices"]) == 1 and not keeps_stop else ""
        for choice in chunk["choices"] if taken in stops else ():
            holder = choice.get("delta") or choice.get("message") or choice
            field = "text" if holder is choice else "content"
            text = holder.get(field)
            if choice.get("finish_reason") != "stop" or not text:
                continue
            if found := _first_stop(text + hidden, stops):
                start, stop = found
                holder[field] = text[: start + len(stop) * keeps_stop]
                nvext["stop_reason"] = stop
        if not wants_reason:
            nvext.pop("stop_reason", None)
        if not nvext:
            chunk.pop("nvext", None)

    return Mender(b'"stop_reason"', mend)


def _first_stop(text: str, stops: list[str]) -> tuple[int, str] | None:
    """Where it starts, and which it is. Of two that end together, the longer counts."""
    found = [(start, stop) for stop in stops if (start := text.find(stop)) >= 0]
    return min(found, key=lambda each: (each[0] + len(each[1]), each[0]), default=None)
