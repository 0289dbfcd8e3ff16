import pydantic

from .._fake.release import LEGACY, config, describe, enumeration


class DecodingBaseConfig:
    """Release 1.2.1 takes it only as an object, and later ones pick the class from a dict."""

    if LEGACY:

        @classmethod
        def from_dict(cls, data):
            if data.get("decoding_type") not in ("NGram", "MTP"):
                raise ValueError(f"Invalid decoding type: {data.get('decoding_type')}")
            return cls()


if LEGACY:
    describe("SpeculativeConfig", pydantic.InstanceOf[DecodingBaseConfig] | None)

CapacitySchedulerPolicy = enumeration("CapacitySchedulerPolicy")
ContextChunkingPolicy = enumeration("ContextChunkingPolicy")
WaitingQueuePolicy = enumeration("WaitingQueuePolicy")
DynamicBatchConfig = config("DynamicBatchConfig")
SchedulerConfig = config("SchedulerConfig")
KvCacheConfig = config("KvCacheConfig")
CacheTransceiverConfig = config("CacheTransceiverConfig")
CudaGraphConfig = config("CudaGraphConfig", "CudaGraphConfigType")
MoeConfig = config("MoeConfig")
TorchLlmArgs = config("TorchLlmArgs")
