"""`openfold doctor`: what works on this machine, and what to install for the rest."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The outputs and gradients of each back end and each fusion are compared with the plain "
        "code's on each kind of device. The status is 1 if one that is installed fails in the "
        "device's default precision or in fp32."
    )


def run(args: argparse.Namespace) -> int:
    from openfold.benchmarks.doctor import examine

    return 0 if examine() else 1
