"""The saved model format: arrays and a JSON manifest, as specified in docs/format.md."""
