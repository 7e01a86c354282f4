"""Skips a test whose program is not installed, except in CI."""

import os

import pytest


def need(found, reason):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return found
