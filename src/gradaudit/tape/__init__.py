"""The tape: what a forward pass computed, and the gradients that its backward delivered."""
