"""Markdown, as docs/performance.md has it."""


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---", *["--:"] * (len(header) - 1)], *rows]:
        print("| " + " | ".join(row) + " |")
    print(flush=True)
