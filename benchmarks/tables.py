"""Prints results as the Markdown tables that the manual uses."""


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---", *["--:"] * (len(header) - 1)], *rows]:
        print("| " + " | ".join(row) + " |")
    print(flush=True)
