"""Turn what the hooks hear into events, by comparing the tensors with what they were."""
