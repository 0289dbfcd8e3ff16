from .._fake.release import LEGACY


class RequestError(RuntimeError):
    pass


if not LEGACY:

    class EngineDeadError(RuntimeError):
        pass
