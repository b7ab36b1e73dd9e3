"""a masked FedAvg round beside a clear one, both over TLS with signed key shares"""

import statistics

from benchmarks.federations import local_round, site_files
from benchmarks.measure import report


def main():
    for count, rounds, repeats in ((4, 100, 3), (16, 50, 3), (100, 12, 1)):
        with site_files(count) as paths:
            pairs = [[local_round(paths, rounds, secure=each) for each in ("on", "off")] for _ in range(repeats)]
        masked, clear = map(statistics.median, zip(*pairs, strict=True))
        report(f"{count} sites, masked", masked, "clear", clear, at_most=2.5 if count == 16 else None)
