from tests.support.gateways import gateway  # noqa: F401
