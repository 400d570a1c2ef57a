"""The process that the user starts, before and around Ray."""
