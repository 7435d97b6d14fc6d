"""The witnesses: one check a file, all with one signature. ``auditing.examination`` lists them."""
