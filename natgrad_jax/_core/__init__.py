"""Types, argument validation and numerical helpers that every layer shares."""
