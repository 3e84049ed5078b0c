"""Formats amounts of money."""


def dollars(amount: float) -> str:
    """Format dollars in cents, with more digits only where cents would hide a small amount."""
    if amount >= 0.995 or round(amount, 2) == round(amount, 6):
        return f"${amount:,.2f}"
    return f"${amount:.{4 if amount >= 0.001 else 6}f}".rstrip("0").ljust(5, "0")
