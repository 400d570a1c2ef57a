"""`verl-opd prepare`: a data set or a file of prompts in, verl's Parquet out."""

import argparse


def add_parser(subcommands: argparse._SubParsersAction) -> None:
    subcommands.add_parser("prepare", help="turn a data set or a file of prompts into verl's format")
