"""A folded list is short, and still selects every path."""

import json
import random

import pytest

from agentguard.gate import path_lists


@pytest.mark.parametrize("seed", range(12))
def test_a_folded_list_is_small_and_selects_every_path(seed):
    generator = random.Random(seed)
    names = [generator.choice("aé\udcff") * generator.choice([1, 9, 900]) + str(n) for n in range(1 + seed**3)]
    paths = {"/".join(generator.choices(names, k=generator.randint(1, 4))) for _ in range(2500)}
    reasons = dict.fromkeys(paths, "why" * generator.choice([1, 1000]))
    folded = path_lists.fold(reasons)
    assert len(json.dumps(folded)) < 400_000
    assert all(path_lists.is_selected(path, folded) for path in paths)
    assert (folded == reasons) == path_lists.fits(reasons)


def test_a_file_is_not_selected_by_a_directory_of_its_name_nor_by_a_prefix():
    assert not any(path_lists.is_selected("ab/c", {one}) for one in ("a", "a/", "ab", "ab/c/"))
