"""The density check, the NUTS cross-check, and the HTML report."""
