"""The checks: one in each file, all with one signature. ``auditing.examination`` lists them."""
