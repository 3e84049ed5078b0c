"""Time `agentguard run -- true` beside `srt true`, in turn, in a small repository of its own.

    python bench/start.py [ROUNDS]

Both commands are taken from PATH. srt is the npm package @anthropic-ai/sandbox-runtime, and needs
bubblewrap, socat and ripgrep.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILES = 50
WARM_UP = 3


def main() -> int:
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 30
    if missing := [name for name in ("agentguard", "srt") if not shutil.which(name)]:
        print(f"not on PATH: {', '.join(missing)}", file=sys.stderr)
        return 1
    with tempfile.TemporaryDirectory() as home:
        repo = Path(home, "repo")
        repo.mkdir()
        env = {"HOME": home, "PATH": os.environ["PATH"]}

        def milliseconds(command: str) -> float:
            start = time.perf_counter()
            subprocess.run(command.split(), cwd=repo, env=env, check=True, input=b"", capture_output=True)
            elapsed = (time.perf_counter() - start) * 1000
            time.sleep(0.05)  # so that what one leaves to the background does not slow the next
            return elapsed

        for number in range(FILES):
            (repo / f"file{number}").write_text(f"{number}\n")
        for step in ("init", "add .", "-c user.name=b -c user.email=b@example.test commit -m files"):
            milliseconds(f"git {step}")
        cases = {
            "srt true": "srt true",
            "agentguard run -- true": "agentguard run -- true",
            "the same, changing one file": "agentguard run -- touch new",
        }
        times: dict[str, list[float]] = {name: [] for name in cases}
        try:
            for _ in range(WARM_UP + rounds):
                for name, command in cases.items():
                    times[name].append(milliseconds(command))
            cold = times["the same as the second, daemon down"] = []
            for _ in range(WARM_UP + rounds):
                milliseconds("agentguard daemon stop")
                cold.append(milliseconds("agentguard run -- true"))
        finally:
            milliseconds("agentguard daemon stop")
    medians = {name: statistics.median(samples[WARM_UP:]) for name, samples in times.items()}
    for name, median in medians.items():
        print(f"{name:38} {median:6.0f} ms {median / medians['srt true']:6.2f} x srt")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
