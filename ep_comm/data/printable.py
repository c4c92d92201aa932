"""Names come from users' files, and must not move the cursor or start a line where they are shown."""


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    """For text that has lines of its own, such as a traceback."""
    return "\n".join(map(printable, text.split("\n")))
