"""Refuse an image that holds a withheld path."""

import contextlib

import pytest

from agentguard.errors import AgentGuardError
from agentguard.sandbox.microvm.image import Image, Recipe


@pytest.mark.parametrize(
    ("source", "holds", "refused"),
    [
        (None, ("/p/repo/.venv/bin",), True),
        (None, ("/p/other",), False),
        ("/", (), True),
        ("/usr", (), False),
    ],
)
def test_an_image_with_any_part_of_a_withheld_path_is_refused(source, holds, refused):
    recipe = Recipe(name="default", source=source)
    image = Image(recipe=recipe, built=None, release="", kernel="", root="", holds=holds)
    with pytest.raises(AgentGuardError, match="must not see") if refused else contextlib.nullcontext():
        image.refuse_if_it_has(["/p/repo"])
