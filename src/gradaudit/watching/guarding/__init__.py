"""What a guard adds to a watch: the decision on each step, and holding the step back."""
