from .._fake.release import config, enumeration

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
