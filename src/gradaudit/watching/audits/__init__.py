"""Records sampled steps as they run, and audits each backward from its tape alone."""
