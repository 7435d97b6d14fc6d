"""A captured step on disk: its format, its writing and its loading. No pickle is involved."""
