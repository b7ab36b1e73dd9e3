"""a FedAvg round at 4 sites, beside the same app on Flower's SuperLink and SuperNodes (this takes minutes)"""

from benchmarks.federations import local_round, plain_round, site_files
from benchmarks.measure import report


def main():
    with site_files(4) as paths:
        report(
            "grpc",
            plain_round(paths, 500),
            "superlink",
            local_round(paths, 6, "superlink", secure="off"),
            at_least=1000,
        )
