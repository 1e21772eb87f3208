"""Training one trial. `trainer.py` has the step. Nothing here knows of Ray."""
