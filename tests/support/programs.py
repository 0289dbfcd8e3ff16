"""Programs from outside Python that some tests run. `.ci/debian-packages` installs them."""

import os
import shutil

import pytest


def program(name, package):
    """Its path. Without it the test skips, except in CI, where that would hide a failure."""
    if path := shutil.which(name):
        return path
    reason = f"{name} is not installed; it is in Debian's package {package}"
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
