"""The processes that hold the student."""
