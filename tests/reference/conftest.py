from functools import cache

import pytest

from logit_loom.testing import tiny_model


@pytest.fixture(scope="package")
def path_of(tmp_path_factory):
    """``path_of(kind, weights)`` is a tiny model's file."""
    folder = tmp_path_factory.mktemp("reference")

    @cache
    def path(kind, weights="f32"):
        return tiny_model(folder / f"{kind}-{weights}.gguf", kind, weights=weights)

    return path
