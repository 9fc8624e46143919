"""The command-line flags that the examples share. A bad value gets a one-line error."""

import argparse
import sys
from pathlib import Path
from typing import NoReturn


class Parser(argparse.ArgumentParser):
    """Has the flags of every training run, with the defaults that an example gives."""

    def __init__(
        self, about: str | None, *, steps: int, lr: float, dtype: str, moments: str
    ) -> None:
        super().__init__(description=about, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        add = self.add_argument
        add("--text", type=Path, help="a UTF-8 file, in place of Python's language reference")
        add("--steps", type=count, default=steps, help="how many updates to make")
        add("--lr", type=rate, default=lr, help="the peak learning rate")
        dtypes = ["float32", "bfloat16", "float16"]
        add("--dtype", choices=dtypes, default=dtype, help="how the weights are stored")
        formats = ["float32", "bfloat16", "packed16", "packed8"]
        add("--moments", choices=formats, default=moments, help="how Adam's state is stored")

    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}")


def count(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"{value} is not a whole number of at least 1")
    return int(value)


def seed(value: str) -> int:
    if not value.isdecimal() or int(value) >= 2**31:
        raise argparse.ArgumentTypeError(f"{value} is not a whole number from 0 to {2**31 - 1}")
    return int(value)


def rate(value: str) -> float:
    if not 0 < float(value) < float("inf"):
        raise argparse.ArgumentTypeError(f"{value} is not a positive number")
    return float(value)


def folder(value: str) -> Path:
    """Makes the folder now, so that a bad path does not wait until the run is over."""
    try:
        Path(value).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot make {value}: {error.strerror}") from None
    return Path(value)


def empty_folder(value: str) -> Path:
    if any(folder(value).iterdir()):
        raise argparse.ArgumentTypeError(f"{value} is not empty")
    return Path(value)


def picture(value: str) -> Path:
    if Path(value).suffix not in (".png", ".svg", ".pdf", ".jpg"):
        raise argparse.ArgumentTypeError(f"{value} does not end in .png, .svg, .pdf or .jpg")
    folder(str(Path(value).parent))
    return Path(value)
