"""The stored form of a search: the keys of its arrays, pickles, and checkpoint files."""
