"""Saves a run with Orbax as it goes, and resumes it where it stopped."""

import argparse
import sys
import zlib
from collections.abc import Iterable
from typing import Any

import orbax.checkpoint as ocp


class Checkpoints:
    """The checkpoints of one run, in the folder `args.checkpoint`. With no folder there are none.

    A run is its text and its flags. Only the flags named in `free` may change when it resumes.
    """

    def __init__(self, args: argparse.Namespace, text: str, free: Iterable[str]) -> None:
        self._args, self._manager = args, None
        ignored = {"checkpoint", "save_every", *free}
        self._run = {name: value for name, value in vars(args).items() if name not in ignored}
        self._run["text"] = f"crc32 {zlib.crc32(text.encode()):08x}"
        self.start = 0  # The number of steps that are already done.
        if args.checkpoint:
            options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
            self._manager = ocp.CheckpointManager(args.checkpoint.resolve(), options=options)
            self.start = self._manager.latest_step() or 0
        if self.start:
            for name, saved in self._manager.metadata(self.start).custom_metadata.items():
                if saved != (given := self._run.get(name)):
                    sys.exit(
                        f"error: {args.checkpoint} was saved with --{name} {saved}, not {given}"
                    )

    def restore(self, like: Any) -> Any:
        """The last tree that was saved. `like` gives its shapes, and need not hold arrays."""
        print(f"Resuming after step {self.start}")
        return self._manager.restore(self.start, args=ocp.args.StandardRestore(like))

    def save(self, done: int, tree: Any) -> None:
        """Saves `tree` if `done` steps make a checkpoint due."""
        if self._manager and (done % self._args.save_every == 0 or done == self._args.steps):
            self._manager.save(done, args=ocp.args.StandardSave(tree), custom_metadata=self._run)
