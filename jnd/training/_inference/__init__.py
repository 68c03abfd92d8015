"""Running a model over data in inference: its scores, or its outputs."""
