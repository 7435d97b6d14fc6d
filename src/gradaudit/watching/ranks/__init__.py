"""How the ranks of a job compare their steps. Nothing here uses the user's process groups."""
