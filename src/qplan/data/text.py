"""Users' text, made safe to show."""


def visible(text: str) -> str:
    """With escapes for what would steer a terminal, or turn the text around it backwards."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
