"""From decoded patches to results: admission control, batching and the loaded models."""
