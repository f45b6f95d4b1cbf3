"""What submitters and agents both need of conda: its settings, and its archives."""

import re


def without_credentials(text: str) -> str:
    """Removes the login, and conda's `/t/TOKEN`, from each address in the text."""
    return re.sub(r"(?<=://)(?:[^\s/]*@)?([^\s/@]*)(?:/t/[^\s/]+(?=/))?", r"\1", text)
