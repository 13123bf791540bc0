"""How the command line is read, beyond what Typer does."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperGroup

from otter.runtime.errors import OtterError


class ListOptionCommand(TyperCommand):
    """Reads `--input a b`, which is what a shell makes of a glob, as `--input a --input b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {name for option in self.params if option.multiple for name in option.opts}
        expanded: list[str] = []
        current = ""
        for word in args:
            if word.startswith("-"):
                current = word.partition("=")[0]
            elif current in lists and expanded[-1] != current:
                expanded.append(current)
            expanded.append(word)
        return super().parse_args(ctx, expanded)


class UniqueOptionGroup(TyperGroup):
    """Rejects an option that takes one value and is given twice. Typer would keep the last."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        command: Any = self
        words = list(args)
        while words and words[0] in getattr(command, "commands", ()):
            command = command.commands[words.pop(0)]
        single = {
            spelling: option.opts[0]
            for option in command.params
            for spelling in option.opts
            if spelling.startswith("-") and not option.multiple and not option.is_flag
        }
        counts = Counter(single.get(word.partition("=")[0]) for word in words)
        for name in (name for name, count in counts.items() if name and count > 1):
            raise OtterError(f"{name} is given {counts[name]} times, and takes one value. Give it once.")
        return super().resolve_command(ctx, args)
