"""Turns a data set or a file of prompts into the Parquet that verl trains on. `convert.prepare` is the way in."""
