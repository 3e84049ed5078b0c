"""Run inside a sandbox: looks for a key wherever a process could, and prints where it is found.

The key is given as a hash and a length, so that looking does not bring it in.
"""

import hashlib
import os
import re
import sys

START, LENGTH, DIGEST = sys.argv[1].encode(), int(sys.argv[2]), sys.argv[3]
# Read-only installations, which cannot hold a key made a moment ago, and the kernel's trees.
PASSED_OVER = ("/usr", "/sys", "/proc", "/dev", *sys.argv[4:])
searched = {"files": 0, "processes": 0}


def search(data, where):
    for match in re.finditer(re.escape(START), data):
        if hashlib.sha256(data[match.start() : match.start() + LENGTH]).hexdigest() == DIGEST:
            print("FOUND in", where)


def search_file(path):
    try:
        with open(path, "rb") as file:
            search(file.read(), path)
        searched["files"] += 1
    except OSError:
        pass


def search_memory(pid):
    with (
        open(f"/proc/{pid}/maps") as maps,
        open(f"/proc/{pid}/mem", "rb", 0) as memory,
        open(f"/proc/{pid}/pagemap", "rb", 0) as pages,
    ):
        for line in maps:
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if not line.split()[1].startswith("rw"):
                continue
            pages.seek(start // 4096 * 8)
            # Runtimes reserve gigabytes that they never touch. A page in use has its top bit set.
            for run in re.finditer(rb"[\x80-\xff]+", pages.read((end - start) // 4096 * 8)[7::8]):
                memory.seek(start + run.start() * 4096)
                search(memory.read(len(run[0]) * 4096), f"the memory of {pid}")
    searched["processes"] += 1


for top in ("/", "/dev/shm"):
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if os.path.join(folder, name) not in PASSED_OVER]
        for name in files:
            if os.path.isfile(path := os.path.join(folder, name)) and not os.path.islink(path):
                search_file(path)
for process in filter(str.isdigit, os.listdir("/proc")):
    search_file(f"/proc/{process}/environ")
    search_file(f"/proc/{process}/cmdline")
    try:
        search_memory(process)
    except OSError:
        pass
print("searched", searched["files"], "files and", searched["processes"], "processes")
