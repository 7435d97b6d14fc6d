"""Audits every backward of code that is no training loop, such as a test."""
