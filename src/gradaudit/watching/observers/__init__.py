"""Turn what the hooks see into events, by comparing the tensors with what they were."""
