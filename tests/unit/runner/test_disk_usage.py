"""Measuring a tree without du."""

import os
import random
import subprocess

from agentguard.util.tree_size import walk


def du(*options):
    return int(subprocess.run(["du", "-s", *options], capture_output=True, check=True).stdout.split()[0])


def test_a_tree_with_links_and_great_depth_measures_as_with_du(tmp_path):
    (top := tmp_path / "top").mkdir()
    (tmp_path / "outside").write_bytes(b"x" * 1_000_000)
    chance, directories = random.Random(1), [top]
    for number in range(200):
        path = chance.choice(directories) / str(number)
        if chance.random() < 0.4:
            path.mkdir()
            directories.append(path)
        else:
            path.write_bytes(b"x" * chance.randrange(20_000))
            os.link(path, chance.choice(directories) / f"{number}-again")
    (top / "link").symlink_to(tmp_path)
    here = os.open(top, os.O_RDONLY)
    for _ in range(1500):  # a longer path than PATH_MAX
        os.mkdir("deep", dir_fd=here)
        here, above = os.open("deep", os.O_RDONLY, dir_fd=here), here
        os.close(above)
    os.close(here)
    try:
        assert walk(str(top)) == (du("-B1", top) - top.stat().st_blocks * 512, du("--inodes", top) - 1, True)
    finally:
        subprocess.run(["rm", "-rf", top], check=True)
