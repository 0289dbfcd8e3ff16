from ._fake.release import record


def _validate(self):
    if self.request_type not in (None, "context_only", "generation_only", "context_and_generation"):
        raise ValueError(f"Unknown request type: {self.request_type}")


DisaggregatedParams = record("DisaggregatedParams", __post_init__=_validate)
