"""The examples in README.md and docs/, read from the Markdown itself."""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby

from tests.commands import ROOT

FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# Within a sentence, only these first words mark a command.
PROGRAMS = "otter|snakemake|make|pytest|python|pip|tar|sbatch|tail|tensorboard|torchrun|source"
INLINE = {"sh": rf"({PROGRAMS}) .+|--config \w+=.+", "yaml": r"[A-Za-z_][\w.-]*: .+"}


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    language: str
    text: str
    inline: bool
    introduction: str  # the paragraph before it

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def words(self):
        """The words of a command, with `{a,b}` expanded as in a shell."""
        words = []
        for word in shlex.split(self.text, comments=True):
            match = re.fullmatch(r"(\S*)\{(\w+(?:,\w+)+)\}(\S*)", word)
            words += [match[1] + item + match[3] for item in match[2].split(",")] if match else [word]
        return ["snakemake", *words] if words[0] == "--config" else words


def _split_commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        for is_operator, words in groupby(shlex.split(line, comments=True), lambda word: word in ("&&", "|")):
            if not is_operator:
                yield shlex.join(words)


def parse_examples(page, text):
    prose = FENCE.sub(lambda block: re.sub(r"[^\n]", " ", block[0]), text)
    matches = []
    for block in FENCE.finditer(text):
        body = re.sub(rf"(?m)^{block[1]}", "", block[3])
        matches += [
            (block.start(), block[2], item, False)
            for item in ([*_split_commands(body)] if block[2] == "sh" else [body])
        ]
    for span in re.finditer(r"`([^`]+)`", prose):
        code = " ".join(span[1].split())
        matches += [(span.start(), kind, code, True) for kind in INLINE if re.fullmatch(INLINE[kind], code)]
    for offset, language, code, inline in sorted(matches, key=lambda item: item[0]):
        introduction = text[:offset].rstrip().rpartition("\n\n")[2]
        yield Example(page, text.count("\n", 0, offset) + 1, language, code, inline, introduction)


EXAMPLES = [
    example
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for example in parse_examples(path.name, path.read_text())
]
