"""What an objective needs."""
