"""The RUN folder and its checkpoints."""
