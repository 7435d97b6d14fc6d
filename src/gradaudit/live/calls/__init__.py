"""The calls that lead to each loss, noted on every step so that they can be made again."""
