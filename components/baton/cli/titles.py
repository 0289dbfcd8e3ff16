"""How a command's answer names a worker or a group."""

from collections.abc import Sequence

from baton.runtime.members import Member, models_of


def with_model(name: str, own: Sequence[Member], everyone: Sequence[Member]) -> str:
    """`own` are the workers that `name` stands for. Their model is added if there are several."""
    models = models_of(own)
    return f"{name} ({', '.join(models)})" if models and len(models_of(everyone)) > 1 else name
