"""Stand-ins that let verl's GPU code run on a CPU. `scripts/simulate.py` puts them into a run."""
