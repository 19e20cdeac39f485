"""Training with torch and skorch. The entry point is ``trainer.train``."""
