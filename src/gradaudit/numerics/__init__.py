"""Thresholds, rounding noise and regions of tensors. Nothing here knows the tape."""
