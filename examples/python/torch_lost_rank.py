"""Kills a worker, and checks that each of the others soon ends with a message that names it.

    rccl-run python3 torch_lost_rank.py --ranks 2

It starts torchrun with this same file, which is then one rank.
"""

from __future__ import annotations

import argparse
import os
import pathlib
import re
import signal
import subprocess
import sys
import tempfile
import time

from ranks import expect

START_SECONDS, PATIENCE_SECONDS = 300, 20


def run_rank() -> None:
    import torch
    import torch.distributed as dist
    from torch_job import job

    # Or torchrun would end the others whatever the library did.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with job("The last rank is killed between two all-reduces.") as device:
        tensor = torch.zeros(1 << 20, device=device)
        for step in range(20):
            if step == 10 and dist.get_rank() == dist.get_world_size() - 1:
                print(f"killed at {time.monotonic()}", file=sys.stderr, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            dist.all_reduce(tensor)
            torch.cuda.synchronize()
        print("finished all steps", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Checks that a killed rank ends a PyTorch job.")
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 65), metavar="2..64")
    ranks = parser.parse_args().ranks
    # After an error PyTorch sleeps four times this long, a minute by default, for its own dump.
    variables = os.environ | {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250"}

    with tempfile.TemporaryDirectory() as folder:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        torchrun += [f"--nproc-per-node={ranks}", f"--log-dir={folder}", "--redirects=2", __file__]
        with subprocess.Popen(torchrun, env=variables) as process:
            try:
                process.wait(START_SECONDS)
            finally:
                process.terminate()
        ended = time.monotonic()
        logs = [next(pathlib.Path(folder).glob(f"**/{rank}/stderr.log")) for rank in range(ranks)]
        texts = [log.read_text(errors="replace") for log in logs]
    print(*texts, sep="\n", file=sys.stderr)

    killed = re.search(r"killed at (\S+)", texts[-1])
    if killed is None:
        sys.exit("the job ended before the last rank was killed")
    seconds = ended - float(killed[1])
    expect(f"whether {seconds:.1f} s is soon", seconds < PATIENCE_SECONDS, True)
    for rank, text in enumerate(texts[:-1]):
        expect(f"whether rank {rank} went on regardless", "finished all steps" in text, False)
        named = re.search(rf"rank {ranks - 1} \(host [^)]*\) has died", text) is not None
        expect(f"whether rank {rank} named the dead one", named, True)
    print(f"passed: the others named rank {ranks - 1}, and the job ended {seconds:.1f} s after it")


if __name__ == "__main__":
    run_rank() if "LOCAL_RANK" in os.environ else main()
