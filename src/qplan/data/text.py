"""Text for people: users' own made safe to show, and counts with their nouns."""


def visible(text: str) -> str:
    """With escapes for what would steer a terminal, or turn the text around it backwards."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
