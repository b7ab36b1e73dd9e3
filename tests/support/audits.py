import re


def audit_entries(printed):
    """Return each entry of `silofit audit` as one line."""
    return re.sub(r"\n  ", " | ", re.sub(r"\n    ", " ", printed)).splitlines()
