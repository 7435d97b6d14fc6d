"""The checks that judge a tape, and the entry points built on them."""
