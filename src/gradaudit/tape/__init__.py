"""Record what a forward pass computed, and replay it. The one home of private torch imports."""
