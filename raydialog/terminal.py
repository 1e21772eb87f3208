"""Text for a terminal: users' words made safe to print, and aligned tables."""

import io
from collections.abc import Container, Sequence


def printable(text: str) -> str:
    """Put text on one line, and spell out whatever a terminal would act on."""
    return escaped(" ".join(text.split()))


def escaped(text: str) -> str:
    """Spell out whatever a terminal would act on, and leave the spaces as they are."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def text_table(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> str:
    """Align cells in columns, never wrapping. All but the `left` columns are set to the right."""
    from rich.console import Console  # Here, as most commands print no table.
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for number in range(len(rows[0])):
        table.add_column(justify="left" if number in left else "right", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))  # As `Text`, brackets are not read as markup.
    Console(file=(out := io.StringIO()), width=1 << 20, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())
