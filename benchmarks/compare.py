"""Run fedctl beside the plain loop and its peers, interleaved, and print a table of medians and ratios."""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict

from measure import HERE, SUPPORTED, python_of

COLUMNS = ("round_s", "wall_s", "peak_pss_mb", "accuracy")


def measure(peer, workload, *options):
    command = [sys.executable, HERE / "measure.py", peer, workload, *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    print(done.stdout.decode().strip(), file=sys.stderr)
    return json.loads(done.stdout)


def print_table(runs):
    print("| Workload | Framework | Runs | Round, ms | Ratio | Process, s | Ratio | Peak MB | Accuracy |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    medians = {
        key: [statistics.median(run[column] or 0 for run in repeats) for column in COLUMNS]
        for key, repeats in runs.items()
    }
    for (workload, peer), (round_s, wall_s, memory, accuracy) in medians.items():
        ours = medians[workload, "fedctl"]
        leads = [f"{theirs / own:.1f}x" * (peer != "fedctl") for theirs, own in ((round_s, ours[0]), (wall_s, ours[1]))]
        cells = [f"{round_s * 1000:.5g}", leads[0], f"{wall_s:.1f}", leads[1], f"{memory:.0f}"]
        cells = [workload, peer, str(len(runs[workload, peer])), *cells, f"{accuracy:.3f}" if accuracy else ""]
        print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SUPPORTED["fedctl"], default=SUPPORTED["fedctl"])
    parser.add_argument("--peers", nargs="+", choices=list(SUPPORTED)[1:], default=list(SUPPORTED)[1:])
    parser.add_argument("--repeats", type=int, default=3, help="for fedctl, the plain loop and pfl")
    parser.add_argument("--slow-repeats", type=int, default=1, help="for Flower and NVFlare")
    arguments = parser.parse_args()
    if missing := [peer for peer in arguments.peers if not python_of(peer).exists()]:
        parser.error(f"not installed: run {HERE / 'setup.sh'} {' '.join(missing)}")
    runs = defaultdict(list)
    for workload in arguments.workloads:
        for repeat in range(arguments.repeats):
            for peer in ("fedctl", *arguments.peers):
                if workload in SUPPORTED[peer] and (
                    peer not in ("flower", "nvflare") or repeat < arguments.slow_repeats
                ):
                    runs[workload, peer].append(measure(peer, workload))
    print_table(runs)


if __name__ == "__main__":
    main()
