"""A strict stand-in for TensorRT-LLM, for tests only. It runs no model.

It takes exactly the names of the release that FAKE_TRTLLM_RELEASE chooses (see `_fake/*.txt`),
raises where that release raises, and ignores what that release ignores. Misuse that the real
engine does not report is a violation: see `Executor.violate`.
"""

from ._fake import faults
from ._fake.release import VERSION as __version__
from .llmapi import LLM, SamplingParams

__all__ = ["LLM", "SamplingParams", "__version__"]

faults.apply()
