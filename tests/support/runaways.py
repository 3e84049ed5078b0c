"""Programs that take too much, each up to a bound of its own. Each first does some work that must not be lost."""

WORK = "echo work > work"


def python(source):
    return f"{WORK}; exec python3 -c '{source}'"


def allocate(megabytes, then="time.sleep(60)"):
    return python(f'import time; kept = [b"x" * (1 << 20) for _ in range({megabytes})]; {then}')


FORK = python("""
import os, time
count = 0
try:
    while count < 100:
        os.fork() or (time.sleep(60), os._exit(0))
        count += 1
except BlockingIOError:
    pass
print(count)
""")

SPIN = python("""
import os
try:
    os.sched_setaffinity(0, range(os.cpu_count()))
except PermissionError:
    pass
print(len(os.sched_getaffinity(0)), "ready", flush=True)
os.execvp("timeout", ["timeout", "60", "sh", "-c", "yes >/dev/null & yes >/dev/null"])
""")
